"""`run` trains from Python. Everything else is `python -m` this package."""

from .runtime.calling import Result, run

__all__ = ["Result", "run"]
