"""Which batches make an optimizer step, and which rank computes each. Pure.

Batch n of an epoch belongs to rank n % ranks. The ranks go through a step in rounds of one batch
each. A round never reaches into the next step, so in a step's last round some may have none.
"""

from dataclasses import dataclass
from math import inf

HOGWILD = "each of hogwild's workers takes steps of its own"
CARRIES = "with each batch it changes"


@dataclass(frozen=True)
class Step:
    """What defines a run beside its seed and its loader. This is part of the run format."""

    batches: int
    # How many batches count as one in the Trainer's settings, such as `val_check_interval`.
    unit: int
    accumulate: int  # as the Trainer was given it
    bound: str | None = None  # why the run depends on the number of devices, if it does


@dataclass(frozen=True)
class Rounds:
    ranks: int
    per_step: int  # batches
    unit: int = 1

    @property
    def per_rank(self) -> int:
        """The rounds of a whole step."""
        return -(-self.per_step // self.ranks)

    @property
    def as_counted(self) -> bool:
        """Whether each round is one batch in the Trainer's settings."""
        return self.unit == self.ranks and self.per_step % self.ranks == 0

    def count(self, batches: int) -> int:
        """Return the rounds that an epoch's first `batches` take."""
        steps, rest = divmod(batches, self.per_step)
        return steps * self.per_rank - (-rest // self.ranks)

    def counted(self, batches: int) -> int:
        """Return what the Trainer's settings call that many batches."""
        return -(-batches // self.unit)

    def numbers(self, first: int, pause: float = inf) -> range:
        """Return the batches of the round that begins with `first`. It ends before `pause`."""
        end_of_step = first - first % self.per_step + self.per_step
        return range(first, int(min(first + self.ranks, end_of_step, pause)))

    def own(self, numbers: range, rank: int) -> int | None:
        number = numbers.start + (rank - numbers.start) % self.ranks
        return number if number in numbers else None
