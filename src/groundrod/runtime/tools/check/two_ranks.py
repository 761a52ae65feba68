"""The rehearsal on two ranks: the safeguards, then rows, steps and metrics beside one process's."""

from dataclasses import replace

from .comparison import compare_metrics, compare_rows
from .findings import Verdict, count
from .sending import Asked
from .stage import Stage
from .step_comparison import compare_steps
from .steps_taken import StepNotes
from .survey import Batch, Census, Scores, Survey
from .take import Record, Take

FAILS = "on several ranks"
_KINDS = ("drift", "repeats", "partial score", "prepared", "all_gather")
_BATCHES_OF_A_RANK = 4


def rehearse(stage: Stage, first: Record) -> Verdict:
    verdict = Verdict("on two ranks")
    hogwild = any(it.strategy.startswith("hogwild") for it in first.all(Asked))
    paired = Take([StepNotes()], ranks=2, paired=True)
    both = stage.hold(Take(ranks=2, hogwild=True) if hogwild else paired)
    if hogwild and both.refusal:  # its workers can't be spawned, as another rehearsal has said
        both = stage.hold(paired)
    kinds = _KINDS if first.safeguards("", "finite") else (*_KINDS, "finite")
    verdict.add(*both.safeguards(FAILS, *kinds))
    if not both.hung and not first.hung:
        _compare(stage, verdict, both)
    if not (both.crash or first.crash or count([verdict], "error")):  # which says more
        steps = compare_steps(stage, both)
        verdict.add(*(replace(it, fails=FAILS) for it in steps.findings))
        verdict.unchecked += steps.unchecked
    if stage.config.run.checks != "stop":  # the user knows of such differences
        verdict.findings = [replace(it, severity="warning") for it in verdict.findings]
    if both.ended_like(first):
        verdict.skipped = "it stops as it does on one process."
    else:
        verdict.add(both.crash_finding(FAILS, "code that does the same on every rank"))
    return verdict


def _compare(stage: Stage, verdict: Verdict, both: Record) -> None:
    """Have one process and two ranks read all rows, and validate with the same weights."""
    two = stage.hold(Take([Survey([])], ranks=2, validation_batches=_BATCHES_OF_A_RANK))
    one = stage.hold(Take([Survey(two.all(Batch))], validation_batches=2 * _BATCHES_OF_A_RANK))
    rows = compare_rows(one.all(Census), two.all(Census))
    metrics = compare_metrics(one.all(Scores), two.all(Scores))
    named = {it.where for it in verdict.findings}
    scored = " ".join(it.problem.problem for it in both.warnings if it.kind.startswith("partial"))
    for part in (rows, metrics):
        verdict.add(*(replace(it, fails=FAILS) for it in part.findings if it.where not in named))
        verdict.unchecked += part.unchecked
    # A measured difference says more than the safeguard's guess from a name.
    if scored and metrics.findings:
        guesses = both.safeguards(FAILS, "partial score")
        verdict.findings = [it for it in verdict.findings if it not in guesses]
    if (crash := one.crash or two.crash) and not both.crash:
        verdict.unchecked.append(f"metrics before any training: {crash.problem}")
