"""Fix how many batches make an optimizer step, so that the devices don't decide it."""

from dataclasses import replace
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from torch.nn import SyncBatchNorm
from torch.optim import LBFGS

from ..common.errors import Refusal
from ..common.protocol.channel import tell
from ..common.protocol.messages import Bound
from ..parallel.rounds import CARRIES, HOGWILD, Rounds, Step
from .compat import loop_state
from .compat.strategies import SHARDING, syncs_batchnorm
from .compat.turn_loop import Dealer, Turns
from .settings import Settings

_KEY = "run.batches_per_step"
OWN_DATA = "each rank's loader gives it data of its own"
_MANUAL = "manual optimization can't accumulate"


class Steps(Callback):
    dealer: Dealer

    def __init__(
        self, settings: Settings, saved: tuple[Step, int] | None, first_ranks: int | None
    ) -> None:
        """`saved` is a checkpoint's step, with the ranks that wrote it."""
        self._first_ranks = first_ranks
        self._wanted, self._is_hogwild = (
            settings.run.batches_per_step,
            settings.plan.strategy == "hogwild",
        )
        self._typed = settings.origins.on_command_line(_KEY)
        self._saved = (settings.step, settings.plan.ranks) if settings.step else saved
        self._trainer: Trainer | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._trainer, self._turns = trainer, Turns(trainer, self.dealer)
        self._step = step = self._defined(trainer.accumulate_grad_batches, trainer.world_size)
        callbacks = vars(trainer)["callbacks"]
        is_scheduled = any(isinstance(it, GradientAccumulationScheduler) for it in callbacks)
        if is_scheduled and not self._wanted:  # a checkpoint has the accumulation of its epoch
            self._step = step = replace(step, batches=step.unit * step.accumulate)
        if self._is_hogwild:
            trainer.accumulate_grad_batches = step.batches
            self._step = replace(step, unit=trainer.world_size, bound=HOGWILD)
            return
        trainer.accumulate_grad_batches = step.batches // step.unit
        if trainer.world_size > 1 or step.unit > 1:
            self._turns.take(Rounds(trainer.world_size, step.batches, step.unit))
        self._turns.idle.must_compute = isinstance(trainer.strategy, SHARDING)
        if not pl_module.automatic_optimization:
            self.end_turns(_MANUAL)
        elif self._saved and (bound := self._saved[0].bound) and bound != HOGWILD:
            self._turns.idle.must_compute |= not bound.startswith(CARRIES)
            self._require_same_ranks(bound)
        if not is_scheduled:
            self._turns.count_rounds(True)

    def _defined(self, given: int, ranks: int) -> Step:
        if self._wanted:
            return Step(self._wanted, 1, given)
        ranks = 1 if self._is_hogwild else ranks
        then = self._saved[0] if self._saved else None
        if then and (given == then.accumulate or ranks * given == then.batches):
            unit = 1 if then.batches % then.unit else then.unit
            return Step(then.batches, unit, given, None if then.bound == HOGWILD else then.bound)
        ranks = ranks if then else self._first_ranks or ranks  # as for a script's later fit
        return Step(ranks * given, ranks, given)

    @property
    def step(self) -> Step:
        """The step as it is now. A callback may change the accumulation."""
        accumulated = self._turns.defined_counts()[0]
        return replace(self._step, batches=accumulated * (1 if self._is_hogwild else self.unit))

    @property
    def unit(self) -> int:
        return self._step.unit

    @property
    def rounds(self) -> Rounds | None:
        return self._turns.rounds

    def end_turns(self, reason: str) -> None:
        """Have each rank run Lightning's own loop, with equally many batches of its own."""
        assert self._trainer
        trainer, ranks = self._trainer, self._trainer.world_size
        if self._is_hogwild or (
            self._step.bound == reason and not self.rounds and self.unit == ranks
        ):
            return
        self._turns.count_rounds(False)
        batches = self.step.batches
        self._require_same_ranks(reason)
        if batches % ranks or (reason == _MANUAL and batches != ranks):
            raise Refusal(
                f"a step of {batches} batches can't be taken on {ranks} rank(s), because {reason}.",
                f"{_KEY}={ranks}",
            )
        self._turns.rounds, trainer.accumulate_grad_batches = None, batches // ranks
        self._step = replace(self._step, unit=ranks, bound=reason)

    def compute_on_every_rank(self, reason: str) -> None:
        """Go on by turns, for a step that needs all ranks."""
        if not self._step.bound or self._step.bound.startswith(CARRIES):
            self._turns.idle.must_compute = True
            self._bind(reason)

    def carries(self, what: str) -> None:
        if not self._step.bound:
            self._bind(f"{CARRIES} {what}")

    def _bind(self, reason: str) -> None:
        self._require_same_ranks(reason)
        self._step = replace(self._step, bound=reason)
        self._say_bound(reason)

    def _require_same_ranks(self, reason: str) -> None:
        assert self._trainer
        if not self._saved or self._saved[1] == (ranks := self._trainer.world_size):
            return
        step, then = self._saved
        if not (self._typed or self._wanted not in (None, step.batches)):
            batches = ranks * self._step.accumulate
            raise Refusal(
                f"the run trained on {then} rank(s), and on {ranks} it would take other steps, "
                f"because {reason}.",
                f"{then} device(s) again, or {_KEY}={batches} to go on as another run",
            )

    def before_dealing(self) -> None:
        """The module is complete now."""
        assert self._trainer
        trainer, layers = self._trainer, self._trainer.lightning_module.modules()
        if trainer.world_size > 1 and (
            syncs_batchnorm(trainer.strategy) or any(isinstance(it, SyncBatchNorm) for it in layers)
        ):
            self.end_turns("SyncBatchNorm normalises over the batches of all ranks")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        step, ranks = self.step, trainer.world_size
        sizes = [getattr(it, "batch_size", None) for it in loop_state.train_loaders(trainer)]
        rows = sum(sizes) if sizes and all(type(it) is int for it in sizes) else None  # type: ignore[arg-type]
        of = f" of {rows} rows, {step.batches * rows} in all" if rows else ""
        if not trainer.fit_loop.done:
            self.say(f"step: {step.batches} batch{'es' * (step.batches > 1)}{of}")
        if ranks > 1 and step.bound and not self._is_hogwild:
            self._say_bound(step.bound)
        elif self.rounds and step.batches < ranks:
            self.say(
                f"note: a step has only {step.batches} batch(es) for {ranks} ranks. "
                f"{_KEY}={ranks} would keep all busy, in a run with larger steps."
            )
        if self.rounds and any(isinstance(it, LBFGS) for it in trainer.optimizers):
            self.compute_on_every_rank("LBFGS can't accumulate")

    def _say_bound(self, reason: str) -> None:
        self.say(f"note: this run depends on the number of devices, because {reason}.")
        if self._trainer and self._trainer.is_global_zero:
            tell(Bound(reason))

    def say(self, text: str) -> None:
        assert self._trainer
        if self._trainer.is_global_zero:
            print(text, flush=True)

    def teardown(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self._trainer:
            self._turns.remove()
            self._trainer, trainer.accumulate_grad_batches = None, self._step.accumulate
