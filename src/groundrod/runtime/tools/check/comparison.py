"""Compare what two ranks have read with what one process has."""

import math

import numpy as np

from .findings import Finding, Verdict
from .survey import Census

_LEAST_SHARE_OF_A_STREAM = 0.75  # a stream's rows are only counted by its batches' first lengths
_SPLIT_ONCE = (
    "leaving the split to the run: a plain DataLoader, with no code that looks at the rank, and "
    "without trainer.use_distributed_sampler=false"
)


def compare_rows(one: list[Census], two: list[Census]) -> Verdict:
    verdict = Verdict("rows")
    for alone in one:
        ranks = [it for it in two if it.number == alone.number]
        if any(it.rows is None for it in (alone, *ranks)):
            what = "whether training misses rows, as an epoch takes too long to read."
            verdict.unchecked.append(what)
        elif len(ranks) == 2:
            verdict.add(_missed(alone, ranks) or _repeated(alone, ranks))
    return verdict


def _distinct(*parts: Census) -> int:
    return len(np.unique(np.concatenate([it.indices for it in parts])))


def _slack(alone: Census) -> float:
    """A last batch may be dropped or filled up, and a sampler that draws varies by chance."""
    rows = alone.rows or 0
    draws = alone.indices is not None and _distinct(alone) < rows
    return alone.batch_size + (3 * math.sqrt(rows) if draws else 0)


def _missed(alone: Census, ranks: list[Census]) -> Finding | None:
    if alone.indices is not None and all(it.length == alone.length for it in ranks):
        expected, read = _distinct(alone), _distinct(*ranks)
    else:
        expected, read = alone.rows or 0, sum(it.rows or 0 for it in ranks)
    too_few = alone.indices is not None or read < _LEAST_SHARE_OF_A_STREAM * expected
    if expected - read <= _slack(alone) or not too_few:
        return None
    problem = (
        f"Rows are missed: an epoch of training has {expected} on one process, but two ranks "
        f"read {read} of them. The data may be split twice, by your code and by the run."
    )
    return Finding("error", problem, alone.where, _SPLIT_ONCE, "")


def _repeated(alone: Census, ranks: list[Census]) -> Finding | None:
    """Streams are left to their safeguard, because each rank may make up rows of its own."""
    expected, read = alone.rows or 0, sum(it.rows or 0 for it in ranks)
    if alone.indices is None or read - expected <= _slack(alone):
        return None
    problem = (
        f"Rows are repeated: an epoch of training has {expected} on one process, but two "
        f"ranks read {read}."
    )
    certain = _distinct(alone) == expected
    return Finding("error" if certain else "warning", problem, alone.where, _SPLIT_ONCE, "")
