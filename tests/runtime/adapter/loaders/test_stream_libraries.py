import json
from pathlib import Path

import pytest
from streaming import Reads, assert_goes_on, kind, resume, steps, train
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from warm import linux

pytestmark = [linux, pytest.mark.thorough]
ROWS = [{"id": it} for it in range(176)]


@pytest.fixture
def lines(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(Path("home").absolute()))
    pytest.importorskip("datasets")
    for number in range(4):
        Path(f"{number}.jsonl").write_text("\n".join(map(json.dumps, ROWS[number::4])))


def of_lines():
    from datasets import IterableDataset

    return IterableDataset.from_json([f"{it}.jsonl" for it in range(4)])


@kind
def hugging_face(size):
    return DataLoader(of_lines(), size)


@kind
def hugging_face_workers(size):
    return DataLoader(of_lines().map(lambda row: {"id": -row["id"]}), size, num_workers=2)


@kind
def hugging_face_shuffled(size):
    return DataLoader(of_lines().shuffle(seed=1, buffer_size=30), size)


@kind
def hugging_face_torchdata(size):
    return StatefulDataLoader(of_lines().repeat(None), size, num_workers=2)


class SetsTheEpoch(Reads):
    def on_train_epoch_start(self):
        self.trainer.train_dataloader.dataset.set_epoch(self.current_epoch)


@pytest.mark.usefixtures("lines")
@pytest.mark.parametrize(("stop_at", "then"), [(15, 2), (22, 1), (26, 1)])
@pytest.mark.parametrize("name", ["", "_workers", "_shuffled", "_torchdata"])
def test_hugging_face(name, stop_at, then):
    module = SetsTheEpoch if name == "_shuffled" else Reads
    print(assert_goes_on(f"hugging_face{name}", stop_at, 1, then, module=module))


@pytest.fixture
def shards():
    webdataset = pytest.importorskip("webdataset")
    with webdataset.ShardWriter("%d.tar", maxcount=44, verbose=0) as writer:
        for row in ROWS:
            writer.write({"__key__": str(row["id"]), "json": row})


def of_shards(**options):
    from webdataset import WebDataset

    return (
        WebDataset("{0..3}.tar", nodesplitter=None, **options).decode().map(lambda it: it["json"])
    )


@kind
def web(size):
    from webdataset import detshuffle

    rows = of_shards(shardshuffle=4, detshuffle=True, seed=1).compose(detshuffle(30, 30))
    return DataLoader(rows, size)


@kind
def web_loader(size):
    from webdataset import WebLoader

    return WebLoader(of_shards(shardshuffle=False), batch_size=size, num_workers=2)


@kind
def web_unseeded(size):
    return DataLoader(of_shards(shardshuffle=False).shuffle(10), size)


@pytest.mark.usefixtures("shards")
@pytest.mark.parametrize(("stop_at", "then"), [(15, 2), (22, 1), (26, 1)])
@pytest.mark.parametrize("name", ["web", "web_loader"])
def test_webdataset(name, stop_at, then):
    print(assert_goes_on(name, stop_at, 1, then))


@pytest.mark.usefixtures("shards")
def test_webdatasets_unseeded_shuffle_goes_on_near_its_place():
    train("broken", "web_unseeded", stop_at=15)
    assert "other rows each time" in resume()
    assert sum(steps("broken")[15]) > 8 * 80


@pytest.fixture
def chunks():
    pytest.importorskip("litdata")
    from litdata.streaming import Cache

    cache = Cache(str(Path("chunks").absolute()), chunk_size=22)
    for row in ROWS:
        cache[row["id"]] = row
    cache.done()
    cache.merge()


def of_chunks():
    from litdata import StreamingDataset

    return StreamingDataset("chunks", shuffle=True)


@kind
def lit(size):
    from litdata import StreamingDataLoader

    return StreamingDataLoader(of_chunks(), batch_size=size)


@kind
def lit_workers(size):
    from litdata import StreamingDataLoader

    return StreamingDataLoader(of_chunks(), batch_size=size, num_workers=2)


@kind
def lit_plain(size):
    return DataLoader(of_chunks(), size)


@pytest.mark.usefixtures("chunks")
@pytest.mark.parametrize("stop_at", [15, 22, 26])
@pytest.mark.parametrize("name", ["lit", "lit_workers", "lit_plain"])
def test_litdata(name, stop_at):
    print(assert_goes_on(name, stop_at))


@pytest.mark.usefixtures("chunks")
@pytest.mark.parametrize("name", ["lit", "lit_workers"])
def test_litdata_splits_itself_and_goes_on_on_as_many_ranks(name):
    train("whole", name, ranks=2)
    train("broken", name, ranks=2, stop_at=15)
    assert "2 device(s) again" in resume(ranks=1, expect=2)
    resume(ranks=2)
    assert steps("broken") == steps("whole")
