"""The table of situations: each one's module, and what makes its outcome sound.

Under DDP it must also be the very run of one process that accumulates a batch for each rank.
"""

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


def same_run(ours, alone):
    one_model(ours, alone)
    assert all(sorted(ours.batches(it)) == sorted(alone.batches(it)) for it in (0, 1))
    for rank in ours.ranks:
        for what in ("weights", "metrics", "lr", "epochs"):
            assert close(rank[what], alone.ranks[0][what]), what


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


def same_contents(ours, alone):
    same_rows(ours, alone)
    read = [sorted(it for rank in run.ranks for it in rank["read"]) for run in (ours, alone)]
    assert read[0] == read[1]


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
    unlike_one: str | None = None  # why no run of one process is the same, if it finishes

    def is_exact(self, strategy):
        stops = self.check.__name__ == "check"
        return strategy != "hogwild" and not (stops or self.unlike_one)


def everywhere(module, title, check, **options):
    return Situation(module, title, check, check, **options)


_WAITS = says(line_of("GathersOnRankZero", "all_gather"), code=1)
_DIFFERENT = [line_of("DifferentCollectives", text) for text in ("broadcast", "all_reduce")]
_UNPREPARED = says(line_of("StateInPrepareData", "DataLoader"), "prepare_data", "setup()", code=1)
BOUND = "says that it depends on the devices"
SITUATIONS = [
    Situation("Ordinary", "an ordinary module", one_model, same_rows),
    Situation("Typical", "shuffling, dropout and BatchNorm", one_model, same_rows),
    everywhere("SubsetSampler", "a `SubsetRandomSampler`", same_rows_and_sizes),
    everywhere("SubsetBatchSampler", "that inside a `BatchSampler`", same_rows_and_sizes),
    everywhere(
        "OwnBatchSampler",
        "a batch sampler that no seed controls",
        same_batches,
        unlike_one="the same batches, in its own order",
    ),
    everywhere("OddRows", "rows that don't divide by the ranks", same_rows),
    everywhere("ShufflesByHand", "a dataset that hooks shuffle", same_rows_and_sizes),
    everywhere("Augmentation", "random augmentation in workers", distinct_draws),
    everywhere("UnsplitStream", "a stream that every rank reads", same_rows),
    Situation("OpenFile", "a file opened before workers fork", same_contents, same_contents),
    everywhere("Unsynced", "metrics without `sync_dist`", same_metrics),
    everywhere("NamesByBatch", "metric names that depend on the batch", same_metrics),
    everywhere("OwnMean", "a mean taken at the epoch's end", same_metrics),
    everywhere("OwnMedian", "a median taken there", same_metrics),
    everywhere("TorchMetrics", "torchmetrics, one logged for a rare class", same_metrics),
    everywhere("TwoLoaders", "two validation loaders", same_metrics, monitor=None),
    everywhere("Plateau", "a plateau scheduler and early stopping", same_decisions, epochs=8),
    everywhere(
        "LogsOnRankZero", "a monitored value that rank 0 alone logs", monitored, monitor="size"
    ),
    Situation("ThawByCallback", "a backbone unfrozen by a callback", one_model, one_model),
    Situation("ThawByHand", "layers frozen and unfrozen by hand", one_model, one_model),
    Situation("Experts", "layers that only some batches use", one_model, one_model),
    Situation("Recomputed", "reentrant activation checkpointing", one_model, one_model),
    Situation(
        "QuasiNewton",
        "LBFGS with a line search",
        one_model,
        says("LBFGS", code=1),
        unlike_one=BOUND,
    ),
    everywhere("Gan", "a GAN", one_model, unlike_one=BOUND),
    Situation(
        "EditsOnRankZero", "weights edited on rank 0 alone", says("head.weight", code=1), finishes
    ),
    Situation("ZeroLoss", "a batch skipped with a zero loss", one_model, one_model),
    Situation("NoLoss", "a batch skipped by returning `None`", one_model, one_model),
    everywhere("GathersOnRankZero", "`all_gather` on rank 0 alone", _WAITS),
    everywhere(
        "SavesOnRankZero",
        "`save_checkpoint` on rank 0 alone",
        says(line_of("SavesOnRankZero", "save_checkpoint"), code=1),
    ),
    Situation(
        "DifferentCollectives", "ranks in different collectives", says(*_DIFFERENT, code=1), None
    ),
    Situation("SlowRank", "a rank that is only slow", one_model, None),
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
    return [*words, f"trainer.accumulate_grad_batches={accumulated(situation, ranks)}"]


def accumulated(situation, ranks):
    return 1 if situation.unlike_one == BOUND else ranks


def needs_one_process(situation, strategy):
    check = situation.under_hogwild if strategy == "hogwild" else situation.check
    return situation.is_exact(strategy) or bool(check and check.__name__.startswith("same_"))


def judge(situation, strategy, ours, alone):
    (situation.under_hogwild if strategy == "hogwild" else situation.check)(ours, alone)
    if situation.is_exact(strategy):
        same_run(ours, alone)
    if situation.unlike_one == BOUND and strategy != "hogwild":
        assert "depends on the number of devices" in ours.output
