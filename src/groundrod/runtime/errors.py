"""The error that users see without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class Refusal(Exception):
    """Bad input or an impossible request: what is wrong, and what to type instead."""

    def __init__(self, problem: str, fix: str | None = None) -> None:
        super().__init__(problem, fix)
        self.problem = problem
        self.fix = fix

    def __str__(self) -> str:
        return f"{self.problem}\n  try: {self.fix}" if self.fix else self.problem


def suggest(wrong: object, valid: Iterable[str], prefix: str = "") -> str:
    """One sentence that names the nearest valid choice, or all of them when none is near."""
    choices = sorted(valid)
    folded = {choice.lower(): choice for choice in choices}
    if nearest := get_close_matches(str(wrong).lower(), folded, n=1):
        return f"Did you mean {prefix}{folded[nearest[0]]}?"
    return f"Valid choices: {', '.join(choices) or 'none'}."
