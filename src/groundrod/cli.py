"""The entry point of the installed script."""

from .runtime.cli import main

__all__ = ["main"]
