"""The version of this folder. Each run records it, and `update` prints it."""

VERSION = "0.4.0"
