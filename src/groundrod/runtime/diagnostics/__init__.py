"""Probes that try what this machine can do: the doctor, and the check of the GPU link."""
