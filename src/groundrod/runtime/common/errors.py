"""The errors that users see without a traceback."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches


class Refusal(Exception):
    """Bad input or an impossible request: what is wrong, and what to type instead."""

    step: int | None = None  # of training, if the cause lies before the one that is under way

    def __init__(self, problem: str, fix: str | None = None) -> None:
        super().__init__(problem, fix)
        self.problem = problem
        self.fix = fix

    def __str__(self) -> str:
        return f"{self.problem}\n  try: {self.fix}" if self.fix else self.problem


class UnknownKey(Refusal):
    """A config has a key that nothing takes."""


class UnknownConfig(Refusal):
    """A name is neither a config in configs/ nor a file."""


class Damaged(Refusal):
    """A file of a run can't be read, or is not whole."""


def portable(refusal: Refusal) -> Refusal:
    """Return a form of `refusal` that another process can unpickle without the user's code."""
    return refusal if type(refusal).__module__ == __name__ else Refusal(str(refusal))


def first_few(names: Sequence[str], most: int) -> str:
    more = len(names) - most
    return ", ".join(names[:most]) + (f" and {more} more" if more > 0 else "")


def suggest(wrong: object, valid: Iterable[str], prefix: str = "") -> str:
    """Return a sentence that names the nearest valid choice, or all if none is near."""
    choices = sorted(valid)
    folded = {choice.lower(): choice for choice in choices}
    if nearest := get_close_matches(str(wrong).lower(), folded, n=1):
        return f"Did you mean {prefix}{folded[nearest[0]]}?"
    return f"Valid choices: {', '.join(choices) or 'none'}."
