"""The rehearsal on two ranks: the safeguards, then rows and steps beside one process's."""

from dataclasses import replace

from .comparison import compare_rows
from .findings import Verdict, count
from .sending import Asked
from .stage import Stage
from .step_comparison import compare_steps
from .steps_taken import StepNotes
from .survey import Census, Survey
from .take import Record, Take

FAILS = "on several ranks"
_KINDS = ("drift", "repeats", "prepared", "state", "data", "schedule", "cut", "logs")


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
    """Have one process and two ranks read all rows."""
    two, one = (stage.hold(Take([Survey()], ranks=ranks)) for ranks in (2, 1))
    rows, named = (
        compare_rows(one.all(Census), two.all(Census)),
        {it.where for it in verdict.findings},
    )
    verdict.add(*(replace(it, fails=FAILS) for it in rows.findings if it.where not in named))
    verdict.unchecked += rows.unchecked
    if (crash := one.crash or two.crash) and not both.crash:
        verdict.unchecked.append(f"the rows of an epoch: {crash.problem}")
