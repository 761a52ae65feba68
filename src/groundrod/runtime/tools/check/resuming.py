"""The rehearsal of a stop: resume from the middle of the first take, and compare the ends."""

import math
from dataclasses import dataclass

from ...common import hash_seed
from .findings import Finding, Verdict
from .set_order import SetsMade
from .snapshots import Ending, Resumed, Stop, Stopper
from .stage import Stage
from .take import Record, Take

_FAILS = "after any resume"
_FIX = (
    "looking for an iterator, a closure or a library's object that training changes. Save that in "
    "on_save_checkpoint() or a state_dict(), or work it out from self.global_step"
)
_SHARE_OF_THE_STEP = 1e-3  # of how far a tensor has moved since the stop


def rehearse(stage: Stage, first: Record) -> Verdict:
    verdict = Verdict("stopped and resumed")
    stop, unbroken = first.last(Stop), first.last(Ending)
    if stage.config.trainer.get("enable_checkpointing") is False:
        verdict.skipped = "the config saves no checkpoint."
    elif not (stop and unbroken):
        verdict.skipped = "the task stops before that." if first.crash else "it has too few steps."
    else:
        (inquiry := _Inquiry(stage, verdict, stop, unbroken)).hold()
        if sets := first.last(SetsMade):
            inquiry.try_other_order(sets.places)
    return verdict


@dataclass
class _Inquiry:
    stage: Stage
    verdict: Verdict
    stop: Stop
    unbroken: Ending

    def hold(self) -> None:
        record = self.stage.hold(Take([Resumed(self.stop)], checkpoint=self.stop.path))
        self.verdict.add(record.crash_finding(_FAILS, _FIX))
        if (resumed := record.last(Ending)) is None or record.crash:
            return
        if self.stop.has_stream:
            self.verdict.unchecked.append("a stop within an epoch, as the data is a stream.")
        if not self._has_other_weights(resumed):
            self._blame_metrics(resumed)
        elif self.stop.simulator:
            self.verdict.unchecked.append(
                f"exactness, as no checkpoint holds {self.stop.simulator}."
            )
        elif self.stop.has_stream and resumed.batches != self.unbroken.batches:
            self.verdict.unchecked.append("exactness, as the stream gives other rows each time.")
        elif self._is_repeatable():
            self._blame_weights(resumed)
        else:
            what = "exactness, as two unbroken runs differ too: something ignores run.seed."
            self.verdict.unchecked.append(what)

    def try_other_order(self, places: list[str]) -> None:
        stopper, seed = Stopper(self.stage.scratch / "other.ckpt"), hash_seed.for_run() ^ 1
        ending = self.stage.hold(Take([stopper], hash_seed=seed)).last(Ending)
        if ending and self._has_other_weights(ending) and self._is_repeatable():
            others = f" Sets are also made at {', '.join(places[:-1])}." if places[:-1] else ""
            problem = (
                "What the task learns depends on the order of a set. Every command on a run fixes "
                f"that order, but other programs get another.{others}"
            )
            fails = "after load(), or outside this project"
            self.verdict.add(Finding("warning", problem, places[-1], "sorted(...)", fails))

    def _is_repeatable(self) -> bool:
        again = self.stage.hold(Take([Stopper(self.stage.scratch / "again.ckpt")])).last(Ending)
        return not self._has_other_weights(again)

    def _has_other_weights(self, ending: Ending | None) -> bool:
        if ending is None or ending.weights.keys() != self.unbroken.weights.keys():
            return True
        for name, expected in self.unbroken.weights.items():
            before, found = self.stop.weights.get(name, expected), ending.weights[name]
            if expected.shape != found.shape:
                return True
            moved = (expected - before).norm() if before.shape == expected.shape else 0
            if (expected - found).norm() > _SHARE_OF_THE_STEP * moved:
                return True
        return False

    def _other_metrics(self, ending: Ending) -> set[str]:
        return {
            name
            for name, expected in self.unbroken.metrics.items()
            if not math.isclose(ending.metrics.get(name, expected), expected, rel_tol=1e-5)
            and not math.isnan(expected)
        }

    def _blame_weights(self, resumed: Ending) -> None:
        suspects = resumed.forgotten
        hint = f" These differ after the resume: {', '.join(suspects)}." if suspects else ""
        problem = f"Something is in no checkpoint, so a resumed run trains other weights.{hint}"
        where = suspects[0] if len(suspects) == 1 else self.stop.where
        self.verdict.add(Finding("error", problem, where, _FIX, _FAILS))

    def _blame_metrics(self, resumed: Ending) -> None:
        """What an epoch gathers and then clears spoils one value only, so it doesn't count."""
        lasting = [name for name in resumed.forgotten if resumed.differs_in(name, self.unbroken)]
        if lasting and (wrong := sorted(self._other_metrics(resumed))):
            problem = f"A resumed run logs another {wrong[0]}. These differ: {', '.join(lasting)}."
            self.verdict.add(Finding("warning", problem, lasting[0], _FIX, _FAILS))
