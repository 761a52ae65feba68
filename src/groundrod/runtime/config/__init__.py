"""Load, merge, validate and instantiate settings."""
