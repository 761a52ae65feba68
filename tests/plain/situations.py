"""The table of situations: each one's module, and what makes its outcome right."""

import inspect
import json
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pytest

import plain_modules


@dataclass
class Outcome:
    code: int | None  # None if it hung
    output: str
    ranks: list[dict]

    @classmethod
    def read(cls, code, output, folder):
        files = sorted(Path(folder).glob("seen*.json"))
        return cls(code, output, [json.loads(path.read_text()) for path in files])

    def batches(self, epoch):
        return [rows for rank in self.ranks for at, rows in rank["train"] if at == epoch]


def close(first, second):
    return first == pytest.approx(second, rel=1e-4, abs=1e-5)


def finishes(ours, alone):
    assert ours.code == 0, ours.output


def one_model(ours, alone):
    finishes(ours, alone)
    assert all(rank["weights"] == ours.ranks[0]["weights"] for rank in ours.ranks)


def same_weights(ours, alone):
    """One process that accumulates as many batches as there are ranks takes the same steps."""
    one_model(ours, alone)
    assert close(ours.ranks[0]["weights"], alone.ranks[0]["weights"])


def same_rows(ours, alone):
    finishes(ours, alone)
    for epoch in (0, 1):
        rows = [
            Counter(row for batch in it.batches(epoch) for row in batch) for it in (ours, alone)
        ]
        assert rows[0] == rows[1]
    assert Counter(row for rank in ours.ranks for row in rank["val"]) == Counter(
        alone.ranks[0]["val"]
    )


def same_rows_and_sizes(ours, alone):
    same_rows(ours, alone)
    assert Counter(map(len, ours.batches(0))) == Counter(map(len, alone.batches(0)))
    assert ours.batches(0) != ours.batches(1)


def same_batches(ours, alone):
    same_rows_and_sizes(ours, alone)
    assert sorted(ours.batches(0)) == sorted(alone.batches(0))


def distinct_draws(ours, alone):
    finishes(ours, alone)
    draws = [x for epoch in (0, 1) for batch in ours.batches(epoch) for row in batch for x in row]
    assert len(set(draws)) == len(draws) == 2 * 12 * 3


def same_metrics(ours, alone):
    """But for the loss, which depends on the weights."""
    finishes(ours, alone)
    expected = {k: v for k, v in alone.ranks[0]["metrics"].items() if k != "val/loss"}
    for rank in ours.ranks:
        assert rank["metrics"].keys() == alone.ranks[0]["metrics"].keys()
        assert rank["metrics"] == ours.ranks[0]["metrics"]
        assert close({name: rank["metrics"][name] for name in expected}, expected)


def same_decisions(ours, alone):
    one_model(ours, alone)
    for rank in ours.ranks:
        assert (rank["lr"], rank["epochs"]) == (alone.ranks[0]["lr"], alone.ranks[0]["epochs"])


def monitored(ours, alone):
    one_model(ours, alone)
    assert len({rank["metrics"]["size"] for rank in ours.ranks}) == 1


def says(*words, code):
    def check(ours, alone):
        assert (ours.code == 0) == (code == 0) and ours.code is not None, ours.output  # noqa: PT018
        for word in words:
            assert word in ours.output, ours.output

    return check


def line_of(module, text):
    lines, first = inspect.getsourcelines(getattr(plain_modules, module))
    return f"plain_modules.py:{first + next(i for i, line in enumerate(lines) if text in line)}"


@dataclass
class Situation:
    module: str
    title: str
    check: Callable
    under_hogwild: Callable | None  # None where it doesn't apply
    epochs: int = 2
    monitor: str | None = "val/loss"
    warns: bool = False


def everywhere(module, title, check, **options):
    return Situation(module, title, check, check, **options)


_WAITS = says(line_of("GathersOnRankZero", "all_gather"), code=1)
_DIFFERENT = [line_of("DifferentCollectives", text) for text in ("broadcast", "all_reduce")]
_UNPREPARED = says(line_of("StateInPrepareData", "DataLoader"), "prepare_data", "setup()", code=1)
SITUATIONS = [
    Situation("Ordinary", "an ordinary module", same_weights, same_rows),
    everywhere("SubsetSampler", "a `SubsetRandomSampler`", same_rows_and_sizes),
    everywhere("SubsetBatchSampler", "that inside a `BatchSampler`", same_rows_and_sizes),
    everywhere("OwnBatchSampler", "a batch sampler of your own", same_batches),
    everywhere("OddRows", "rows that don't divide by the ranks", same_rows),
    everywhere("ShufflesByHand", "a dataset that hooks shuffle", same_rows_and_sizes),
    everywhere("Augmentation", "random augmentation in workers", distinct_draws),
    everywhere(
        "UnsplitStream",
        "a stream that every rank reads",
        says("duplicate", "shard=True", code=0),
        warns=True,
    ),
    everywhere(
        "OpenFile", "a file opened before workers fork", says("dataset.source", code=0), warns=True
    ),
    everywhere("Unsynced", "metrics without `sync_dist`", same_metrics),
    everywhere("NamesByBatch", "metric names that depend on the batch", same_metrics),
    everywhere("OwnMean", "a mean taken at the epoch's end", same_metrics),
    everywhere(
        "OwnMedian", "a median taken there", says("val/typical", "torchmetrics", code=0), warns=True
    ),
    everywhere("TorchMetrics", "torchmetrics, one logged for a rare class", same_metrics),
    everywhere("TwoLoaders", "two validation loaders", same_metrics, monitor=None),
    everywhere("Plateau", "a plateau scheduler and early stopping", same_decisions, epochs=8),
    everywhere(
        "LogsOnRankZero", "a monitored value that rank 0 alone logs", monitored, monitor="size"
    ),
    Situation("ThawByCallback", "a backbone unfrozen by a callback", same_weights, one_model),
    Situation("ThawByHand", "layers frozen and unfrozen by hand", same_weights, one_model),
    Situation("Experts", "layers that only some batches use", same_weights, one_model),
    Situation("Recomputed", "reentrant activation checkpointing", same_weights, one_model),
    Situation("QuasiNewton", "LBFGS with a line search", one_model, says("LBFGS", code=1)),
    everywhere("Gan", "a GAN", one_model),
    Situation(
        "EditsOnRankZero", "weights edited on rank 0 alone", says("head.weight", code=1), finishes
    ),
    Situation("ZeroLoss", "a batch skipped with a zero loss", same_weights, one_model),
    Situation("NoLoss", "a batch skipped by returning `None`", same_weights, one_model),
    everywhere("GathersOnRankZero", "`all_gather` on rank 0 alone", _WAITS),
    everywhere(
        "SavesOnRankZero",
        "`save_checkpoint` on rank 0 alone",
        says(line_of("SavesOnRankZero", "save_checkpoint"), code=1),
    ),
    Situation(
        "DifferentCollectives", "ranks in different collectives", says(*_DIFFERENT, code=1), None
    ),
    Situation("SlowRank", "a rank that is only slow", same_weights, None),
    everywhere("StateInPrepareData", "state set in `prepare_data`", _UNPREPARED),
    everywhere("Lazy", "a lazy layer", says("batch", code=1)),
    everywhere("WorkerKilled", "a loader worker killed for memory", says("out of memory", code=1)),
]


def settings(situation, strategy, ranks, folder):
    """The words after `train`. With one process, `ranks` batches make a step."""
    config = Path(folder).with_name("plain.yaml")
    config.write_text("trainer: {accelerator: cpu}\n")
    words = [str(config), f"model._target_=plain_modules.{situation.module}", f"run.dir={folder}"]
    words += [
        f"trainer.max_epochs={situation.epochs}",
        f"run.monitor={situation.monitor or 'null'}",
    ]
    if strategy != "single":
        return [*words, f"trainer.strategy={strategy}", f"trainer.devices={ranks}"]
    return [*words, f"trainer.accumulate_grad_batches={ranks if compares_steps(situation) else 1}"]


def compares_steps(situation):
    return situation.check is same_weights


def needs_one_process(check):
    return check.__name__.startswith("same_")
