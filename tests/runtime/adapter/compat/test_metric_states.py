import copy
import importlib
import pkgutil
import warnings
from contextlib import suppress
from inspect import isabstract, signature
from unittest.mock import patch

import pytest
import torch
import torchmetrics
from lightning.pytorch import LightningModule

from groundrod.runtime.adapter.compat import metric_states
from groundrod.runtime.adapter.state.held import Held
from groundrod.runtime.parallel import peers
from groundrod.runtime.parallel.packing import pack, unpack

CPU, SIZES = torch.device("cpu"), (6, 6, 6, 4)
WORDS = ["the cat sat down", "a dog ran far away", "the dog sat", "birds fly high up"]


def update(metric, number, inputs):
    torch.manual_seed(number)  # as in a run, random numbers belong to the batch
    metric.update(*copy.deepcopy(inputs))


def pooled(shares):
    """Return the first rank's metric once all are pooled. Each share is {batch number: inputs}."""
    sent, pools = [], []
    for rank, (metric, batches) in enumerate(shares):
        pool = metric_states.PooledMetrics(rank, CPU)
        pool.metrics = {
            str(k): it
            for k, it in enumerate(metric.modules())
            if isinstance(it, torchmetrics.Metric)
        }
        for number, inputs in batches.items():
            update(metric, number, inputs)
            pool.note_batch(number)
        pools.append(pool)

    def gather(own, device):
        sent.append(unpack(pack(own), device))
        return sent[::-1]

    with patch.object(peers, "gather_tensors", gather):
        for pool in reversed(pools):
            pool.pool()
            metric_states.unsynced.__exit__()
    return shares[0][0]


def inputs(rows):
    """Yield the arguments of each kind of metric."""
    rand, whole = torch.rand, torch.randint
    labels, texts = torch.arange(rows) % 3, [WORDS[it] for it in whole(4, (rows,))]
    corners = rand(rows, 2, 2) * 20
    boxes = [
        {"boxes": torch.cat([it, it + 9], 1), "labels": whole(2, (2,)), "scores": rand(2)}
        for it in corners
    ]
    yield from [
        (rand(rows), labels % 2),
        (rand(rows), rand(rows)),
        (rand(rows),),
        (whole(3, (rows,)), labels),
    ]
    yield from [(rand(rows, 3).softmax(1), labels), (rand(rows, 3), whole(2, (rows, 3)))]
    yield from [(rand(rows, 3).softmax(1), rand(rows, 3).softmax(1)), (rand(rows, 4), labels)]
    yield from [(rand(rows), labels % 2, whole(2, (rows,))), (whole(3, (rows, 3)),)]
    yield from [(rand(rows, 3, 48, 48), rand(rows, 3, 48, 48)), (rand(rows, 3, 16, 16),)]
    yield from [
        (whole(2, (rows, 3, 8, 8)), whole(2, (rows, 3, 8, 8))),
        (rand(rows, 5, 4), whole(4, (rows, 5))),
    ]
    yield from [
        (rand(rows, 2, 600), rand(rows, 2, 600)),
        (rand(rows, 1, 16, 16), rand(rows, 1, 16, 16)),
    ]
    yield from [
        (rand(2, 1, 180, 180), rand(2, 1, 180, 180)),
        (whole(2, (rows, 4, 4, 2)), whole(2, (rows, 4, 4, 2))),
    ]
    yield from [(rand(rows, 5, 3), rand(rows, 5, 3)), (rand(rows, 4, 4, 2), rand(rows, 4, 4, 2))]
    sharp = {"ms": rand(rows, 3, 16, 16), "pan": rand(rows, 3, 32, 32)}
    yield from [(rand(rows, 3, 8, 8), rows % 3 == 0), (rand(rows, 3, 32, 32), sharp)]
    asked = [{"id": it, "prediction_text": WORDS[0], "answers": {"text": [it]}} for it in texts]
    yield from [(asked, asked), ({"a": rand(rows)}, {"a": rand(rows)})]
    yield from [(texts, texts[::-1]), (texts, [[it] for it in texts[::-1]]), (boxes, boxes[::-1])]


OPTIONS = {
    **dict.fromkeys(["num_classes", "num_labels"], 3),
    **dict.fromkeys(["min_precision", "min_recall", "min_sensitivity", "min_specificity"], 0.5),
    **{"beta": 2.0, "p": 2, "threshold": 0.5, "num_groups": 2, "data_range": 1.0, "task": "binary"},
    **{"things": {0}, "stuffs": {1}},
    **dict.fromkeys(["metric", "base_metric", "wrapped_metric"], torchmetrics.MeanSquaredError()),
}
FEATURES = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
SPECIAL = {
    "ClasswiseWrapper": {"metric": torchmetrics.Recall("multiclass", num_classes=3, average=None)},
    "ExactMatch": {"task": "multilabel", "num_labels": 3},
    "LipVertexError": {"mouth_map": [0, 1]},
    "MultitaskWrapper": {"task_metrics": {"a": torchmetrics.MeanSquaredError()}},
    "MultioutputWrapper": {"num_outputs": 3},
    "ROUGEScore": {"rouge_keys": ("rouge1", "rougeL")},
    "PermutationInvariantTraining": {"metric_func": lambda a, b: (a - b).square().mean(-1)},
    "FrechetInceptionDistance": {"feature": FEATURES},
    "MemorizationInformedFrechetInceptionDistance": {"feature": FEATURES},
}


def classes():
    for package in pkgutil.iter_modules(torchmetrics.__path__):
        if package.name != "functional" and not package.name.startswith("_"):
            members = vars(importlib.import_module(f"torchmetrics.{package.name}")).values()
            kinds = (
                it for it in members if isinstance(it, type) and issubclass(it, torchmetrics.Metric)
            )
            yield from (it for it in kinds if not isabstract(it) and it.__name__[0] != "_")


def made(kind):
    wanted = signature(kind.__init__).parameters | signature(kind.__new__).parameters
    needed = {name for name, it in wanted.items() if it.default is it.empty}
    needed |= {"num_classes"} if kind.__name__.startswith("Multiclass") else set()
    options = {name: it for name, it in OPTIONS.items() if name in needed}
    return kind(**options | SPECIAL.get(kind.__name__, {}))


def usable(kind, batches):
    """Return a metric that needs no download, with inputs that it takes and its value."""
    if {"model_name_or_path", "net_type"} & {*signature(kind.__init__).parameters}:
        return None
    for wanted in zip(*batches, strict=True):
        with suppress(Exception):
            metric = made(kind)
            alone = copy.deepcopy(metric)
            for number, arguments in enumerate(wanted):
                update(alone, number, arguments)
            return metric, wanted, alone.compute()
    return None


def is_split(metric, arguments):
    module = LightningModule()
    module.metric = copy.deepcopy(metric)
    held = Held(module)
    module.metric.update(*copy.deepcopy(arguments))
    return not held.changed()


@pytest.mark.thorough
def test_every_metric_is_that_of_one_process_on_uneven_shares():
    torch.manual_seed(0)
    batches, wrong = [[*inputs(rows)] for rows in SIZES], []
    counts = {"split": [], "whole": [], "not run": []}
    for kind in sorted({*classes()}, key=str):
        with (
            warnings.catch_warnings(action="ignore"),
            patch("socket.socket", side_effect=OSError),
            patch("socket.getaddrinfo", side_effect=OSError),
        ):
            if not (found := usable(kind, batches)):
                counts["not run"].append(kind.__name__)
                continue
            metric, arguments, expected = found
            counts["split" if (split := is_split(metric, arguments[0])) else "whole"].append(
                kind.__name__
            )
            shares = [
                (copy.deepcopy(metric), {it: arguments[it] for it in own})
                for own in ([0, 3], [1], [2], [])
            ]
            try:
                value = pooled(shares).compute() if split else expected
                torch.testing.assert_close(
                    value, expected, rtol=1e-3, atol=1e-4, equal_nan=True, check_dtype=False
                )
            except Exception as error:
                wrong.append(f"{kind.__name__}: {error}")
    print({name: len(it) if name == "split" else it for name, it in counts.items()})
    assert not wrong, "\n".join(wrong)
    assert len(counts["split"]) > 200


def test_lists_keep_the_order_of_the_batches():
    shares = [
        (torchmetrics.CatMetric(), {it: [torch.tensor([float(it)])] for it in own})
        for own in ([0, 2], [1], [])
    ]
    assert pooled(shares).compute().tolist() == [0, 1, 2]


def test_a_share_that_is_taken_can_be_added_to_another_metric():
    helper, own = torchmetrics.MeanMetric(), torchmetrics.MeanMetric()
    helper.update(4.0)
    own.update(2.0)
    metric_states.add_share(own, metric_states.take_share(helper))
    assert (own.compute(), helper.update_called) == (3, False)


def test_computing_more_than_a_batch_is_noticed():
    metric, before = torchmetrics.SumMetric(), metric_states.unsynced.computed
    with metric_states.unsynced:
        metric(1.0)
        assert metric_states.unsynced.computed == before
        metric.compute()
    assert metric_states.unsynced.computed == before + 1
