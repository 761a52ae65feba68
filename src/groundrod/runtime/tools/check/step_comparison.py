"""Find the first thing in which two ranks depart from one process that takes the same steps."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest

from ...adapter.loaders.attribute_state import State
from .culprits import Computed, Inside, LossTrace, WriteTrace, Written
from .findings import Finding, Severity, Verdict
from .snapshots import differences, users_name
from .stage import Stage
from .steps_taken import BatchTaken, Outline, Sketch, StepNotes, StepTaken
from .take import Observer, Record, Take

_NOISE = 1e-2  # a gradient this much smaller than the largest may be nothing but rounding
_BY_STEP = "working it out from the batch and self.global_step, which are the same on any devices"
_FIXES = {
    "rows": "data that does not look at the rank or the number of ranks",
    "loss": _BY_STEP,
    "gradient": "changing gradients once in a step, in on_before_optimizer_step",
    "option": "a fixed value, since run.batches_per_step and not the devices decide a step's rows",
    "buffer": "self.all_gather before the update, or an update once in a step",
    "weight": "changing it once in a step, in optimizer_step, and from no rank's own rows",
}


@dataclass(frozen=True)
class _Difference:
    kind: str  # a key of _FIXES
    step: int
    name: str = ""
    batch: BatchTaken | None = None
    found: float | None = None
    expected: float | None = None
    ranks_agree: bool = False  # with each other, so that the run is another but not a broken one


def compare_steps(stage: Stage, two: Record) -> Verdict:
    verdict, outline = Verdict("steps"), two.last(Outline)
    if outline and outline.bound:
        verdict.unchecked.append(f"the steps of one process, because {outline.bound}.")
    if not outline or outline.bound:
        return verdict
    one = stage.hold(_alone())
    if one.crash:
        verdict.unchecked.append(f"the steps of one process: {one.crash.problem}")
    elif first := next(_differences(one, two), None):
        again = stage.hold(_alone(*(watchers := _watchers(first))))
        if (own := next(_differences(one, again), None)) and own.step <= first.step:
            what = "the steps of one process, as two runs of it differ: something ignores run.seed."
            verdict.unchecked.append(what)
        elif first.kind == "loss":
            ranks = stage.hold(Take(watchers, ranks=2, paired=True))
            verdict.add(_about_the_loss(first, outline, again.all(Inside), ranks.all(Inside)))
        else:
            verdict.add(_finding(first, outline, again.all(Written)))
    return verdict


def _alone(*observers: Observer) -> Take:
    return Take([StepNotes(), *observers], paired=True)


def _watchers(it: _Difference) -> list[Observer]:
    if it.kind == "loss" and it.batch:
        return [LossTrace(it.batch.epoch, it.batch.number)]
    has_tensor = it.kind in ("gradient", "buffer", "weight")
    return [WriteTrace(it.step, it.name, it.kind == "gradient")] if has_tensor else []


def _differences(one: Record, two: Record) -> Iterator[_Difference]:
    """Yield them in the order of time, as long as rounding has had no part in the weights."""
    batches = {(it.epoch, it.number): it for it in two.all(BatchTaken)}
    for alone in one.all(StepTaken):
        step, ranks = alone.step, [it for it in two.all(StepTaken) if it.step == alone.step]
        if not ranks:
            return
        for batch in (it for it in one.all(BatchTaken) if it.step == step):
            other = batches.get((batch.epoch, batch.number))
            if other is None or (other.step, other.rows) != (step, batch.rows):
                yield _Difference("rows", step, batch=batch)
            elif _unequal(batch.loss, other.loss):
                yield _Difference("loss", step, "", batch, other.loss, batch.loss)
        floor = _NOISE * max((it.size for it in alone.gradients.values()), default=0)
        yield from _in_tensors("gradient", alone, ranks, floor)
        for name, expected in alone.options.items():
            found = [it.options.get(name) for it in ranks]
            if any(_unequal(expected, it) for it in found):
                wrong = next(it for it in found if _unequal(expected, it))
                yield _Difference("option", step, name, None, wrong, expected, len({*found}) == 1)
        yield from _in_tensors("buffer", alone, ranks, _NOISE)
        # Adam makes a whole step of a gradient that is only rounding.
        if any(it.differs(ranks[0].gradients.get(k), share=0) for k, it in alone.gradients.items()):
            return
        yield from _in_tensors("weight", alone, ranks, 0)


def _unequal(first: float | None, second: float | None) -> bool:
    """Values that are not finite are left to the safeguards."""
    if first is None or second is None:
        return first is not second
    return math.isfinite(first) and not math.isclose(first, second, rel_tol=1e-4, abs_tol=1e-12)


def _in_tensors(
    kind: str, alone: StepTaken, ranks: list[StepTaken], floor: float
) -> Iterator[_Difference]:
    tables: list[dict[str, Sketch]] = [getattr(it, f"{kind}s") for it in (alone, *ranks)]
    for name, expected in tables[0].items():
        found = [it.get(name) for it in tables[1:]]
        if any(expected.differs(it, floor) for it in found):
            agree = found[0] is not None and not found[0].differs(found[-1], floor)
            yield _Difference(kind, alone.step, name, ranks_agree=agree and kind != "gradient")


def _severity(ranks_agree: bool) -> Severity:
    return "warning" if ranks_agree else "error"


def _finding(it: _Difference, outline: Outline, writes: list[Written]) -> Finding:
    hook = {"rows": "train_dataloader", "option": "configure_optimizers"}.get(it.kind)
    where = writes[-1].where if writes else outline.places.get(hook or "training_step")
    if it.batch:
        problem = f"batch {it.batch.number} of epoch {it.batch.epoch} is not that of one process"
    elif it.kind == "option":
        problem = f"the optimizer's {it.name} is {it.found}, but {it.expected} on one process"
    else:
        what = "the gradient of" if it.kind == "gradient" else f"the {it.kind}"
        problem = f"{what} model.{it.name} is not that of one process"
        problem += "" if it.ranks_agree or it.kind == "gradient" else ", nor the other rank's"
    problem = f"In step {it.step}, {problem}. Up to there the two runs are the same."
    where = where or ("data" if it.batch else "model")
    return Finding(_severity(it.ranks_agree), problem, where, _FIXES[it.kind], "")


def _about_the_loss(
    it: _Difference, outline: Outline, one: list[Inside], two: list[Inside]
) -> Finding:
    assert it.batch
    where, suspects, apart = outline.places.get("training_step", "model"), [], []
    on_rank = next((each for each in two if each.is_the_batch), None)
    if one and on_rank and (first := _first_to_differ(one[0].operations, on_rank.operations)):
        near, far = (_named(names, one[0].attributes, on_rank.attributes) for names in first.names)
        where, suspects = first.where, near or far
        apart = _named(first.names[1], two[0].afterwards, two[-1].afterwards)
    problem = (
        f"In step {it.step}, the loss of batch {it.batch.number} is {_shown(it.found)}, but "
        f"{_shown(it.expected)} on one process, with the same rows and weights."
    )
    if suspects:
        problem += (
            f" Before it, the runs differ in {' and '.join(suspects)}. A rank sees only every "
            "other batch, so it can't carry a value from one to the next."
        )
    ranks_agree = bool(suspects) and set(apart).isdisjoint(suspects)
    return Finding(_severity(ranks_agree), problem, where, _BY_STEP, "")


def _first_to_differ(one: list[Computed], two: list[Computed]) -> Computed | None:
    pairs = zip_longest(one, two)
    return next((a or b for a, b in pairs if not (a and b) or a.result.differs(b.result)), None)


def _named(names: set[str], first: State, second: State) -> list[str]:
    paths = (it for it in differences(first, second) if it.split(".")[2] in names)
    return sorted({*map(users_name, paths)})


def _shown(loss: float | None) -> str:
    return "missing" if loss is None else f"{loss:.6g}"
