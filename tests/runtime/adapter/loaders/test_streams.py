import itertools
import os
import random
from collections import UserList
from pathlib import Path

import pytest
import torch
from streaming import Reads, assert_goes_on, kind, resume, steps, train
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

from groundrod.runtime import loader
from groundrod.runtime.adapter.loaders.stream_attributes import StreamAttributes

from warm import checkpoint, linux

pytestmark = linux


def own_numbers(numbers):
    info = get_worker_info()
    return itertools.islice(numbers, info.id, None, info.num_workers) if info else numbers


class Endless(IterableDataset):
    def __iter__(self):
        return ({"id": it + random.random() / 2} for it in itertools.count())


class Seekable(IterableDataset):
    """It would begin every later pass where it was loaded."""

    def __init__(self, rows=176, splits=True):
        self.rows, self.splits, self.start, self.given = rows, splits, 0, 0

    def __iter__(self):
        numbers = own_numbers(range(self.rows)) if self.splits else range(self.rows)
        self.given = self.start
        for number in itertools.islice(numbers, self.start, None):
            self.given += 1
            with Path("made").open("a") as file:
                print(number, file=file)
            yield {"id": number}

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.start = state["given"]


class LosesItsBuffer(Seekable):
    def __iter__(self):
        rows, buffer = super().__iter__(), []
        for row in rows:
            buffer.append(row)
            if len(buffer) > 20:
                yield buffer.pop(row["id"] % 7)
        yield from buffer


class CountsItsPasses(IterableDataset):
    passes = 0

    def __iter__(self):
        self.passes += 1
        return ({"id": 100 * self.passes + it} for it in own_numbers(range(48)))


class RunsOn:
    def __init__(self, size):
        self.batches = iter(DataLoader(Endless(), size))

    def __iter__(self):
        return itertools.islice(self.batches, 12)


class ShufflesInPlace(IterableDataset):
    def __init__(self):
        self.files = [Path(str(it)) for it in range(48)]

    def __iter__(self):
        random.Random(0).shuffle(self.files)
        return ({"id": int(it.name)} for it in self.files)


class FromAFile(IterableDataset):
    def __iter__(self):
        return ({"id": int(it)} for it in itertools.cycle(Path("data").read_text().split()))


class Unseeded(IterableDataset):
    def __iter__(self):
        return ({"id": it + os.urandom(1)[0] / 512} for it in itertools.count())


for name, make in {
    "endless": lambda size: DataLoader(Endless(), size),
    "sharded": lambda size: loader(Endless(), size, shard=True, num_workers=0),
    "listed": lambda size: UserList(DataLoader([{"id": it} for it in range(96)], size)),
    "seekable": lambda size: DataLoader(Seekable(), size),
    "in_workers": lambda size: DataLoader(Seekable(), size, num_workers=2, persistent_workers=True),
    "dealt": lambda size: loader(Seekable(splits=False), size, shard=True, num_workers=2),
    "torchdata": lambda size: StatefulDataLoader(Seekable(), size),
    "torchdata_workers": lambda size: StatefulDataLoader(Seekable(), size, num_workers=2),
    "torchdata_alone": lambda size: StatefulDataLoader(Endless(), size),
    "buffered": lambda size: DataLoader(LosesItsBuffer(), size),
    "counting": lambda size: DataLoader(CountsItsPasses(), size),
    "counting_workers": lambda size: DataLoader(
        CountsItsPasses(), size, num_workers=2, persistent_workers=True
    ),
    "running_on": RunsOn,
    "in_place": lambda size: DataLoader(ShufflesInPlace(), size),
    "cycled": lambda size: [DataLoader(Seekable(), size), DataLoader(CountsItsPasses(), size)],
    "file": lambda size: DataLoader(FromAFile(), size),
    "unseeded": lambda size: DataLoader(Unseeded(), size),
}.items():
    make.__name__ = name
    kind(make)


@pytest.mark.parametrize(
    ("name", "stop_at", "first", "then"),
    [
        ("endless", 13, 1, 2),
        ("sharded", 13, 2, 3),
        ("listed", 15, 2, 1),
        ("buffered", 15, 1, 1),
        ("torchdata_alone", 15, 2, 1),
        ("cycled", 15, 1, 2),
        *itertools.product(
            ["counting", "counting_workers", "running_on", "in_place"], [6, 12, 15], [1], [1, 2]
        ),
    ],
)
@pytest.mark.thorough_except("*endless*")
def test_a_stream_goes_on_at_its_next_row(name, stop_at, first, then):
    assert "skipping what the stream had given" in assert_goes_on(name, stop_at, first, then)


@pytest.mark.parametrize("then", [1, 2])
@pytest.mark.parametrize(
    "name", ["seekable", "in_workers", "dealt", "torchdata", "torchdata_workers"]
)
@pytest.mark.thorough_except("*in_workers-1*")
def test_a_streams_own_state_spares_reading_it_again(name, then):
    assert_goes_on(name, 19, 1, then)
    train("first_epoch", name, "trainer.max_steps=19")
    Path("broken").rename("used")
    Path("first_epoch").rename("broken")
    Path("made").write_text("")
    resume("trainer.max_steps=20", ranks=then)
    assert "60" not in Path("made").read_text().split()


def test_a_stream_that_has_changed_is_refused():
    Path("data").write_text(text := " ".join(map(str, range(100))))
    train("broken", "file", stop_at=9)
    Path("data").write_text(text.replace(" 45 ", " 44 "))
    before = checkpoint("broken")["global_step"], steps("broken")
    assert "gives other rows than it gave before" in resume(expect=2)
    assert before == (checkpoint("broken")["global_step"], steps("broken"))
    assert "warning: a training stream gives other rows" in resume("run.checks=warn")
    assert steps("broken")[9] == [*range(72, 80)]


@pytest.mark.thorough
def test_a_stream_that_is_never_the_same_does_not_start_again():
    train("broken", "unseeded", stop_at=9)
    assert "other rows each time that it is read" in resume()
    assert [*map(int, steps("broken")[9])] == [*range(72, 80)]


@pytest.mark.thorough
def test_another_batch_size_goes_on_at_the_same_row():
    train("broken", "endless", "trainer.max_steps=9")
    resume("model.size=2", "trainer.max_steps=12")
    assert "note:" not in resume("trainer.max_steps=15")
    assert [int(it) for ids in steps("broken").values() for it in ids] == [*range(96)]


class Harder(Seekable):
    def __init__(self):
        super().__init__()
        self.offset, self.mix = 0, [0.0]

    def __iter__(self):
        return ({"id": it["id"] + self.offset + self.mix[0]} for it in super().__iter__())


class Teaches(Reads):
    def setup(self, stage):
        self.stream = Harder()
        self.stream.state_dict = self.stream.state_dict if self.kind == "stateful" else None

    def train_dataloader(self):
        return DataLoader(self.stream, 4)

    def on_before_optimizer_step(self, optimizer):
        if self.global_step % 5 == 4:
            self.stream.offset += 1000
            self.stream.mix[0] += 0.5


@pytest.mark.parametrize("name", ["stateful", "plain"])
@pytest.mark.parametrize("step", [15, 17, 22, 26])
@pytest.mark.thorough
def test_what_a_hook_changes_in_a_stream_takes_effect_at_the_same_row(name, step):
    train("whole", name, module=Teaches)
    train("broken", name, f"trainer.max_steps={step}", module=Teaches)
    assert "note:" not in resume("trainer.max_steps=30")
    assert steps("broken") == steps("whole")


class Played(IterableDataset):
    def __init__(self, memory):
        self.memory = memory

    def __iter__(self):
        return ({"id": random.choice(self.memory)} for _ in range(96))


def test_a_stream_may_hold_options_whose_missing_attributes_raise_key_errors():
    options = type("Options", (dict,), {"__getattr__": dict.__getitem__})(size=4)
    other = Played([0.0])
    attributes = StreamAttributes(Played([options, other.__iter__]))
    assert not attributes.reaches({id(torch)})
    assert attributes.reaches({id(other)})
    memory = [0.0]
    assert StreamAttributes(Played([memory.pop])).reaches({id(memory)})


class Plays(Reads):
    def __init__(self, kind, stop_at=None):
        super().__init__(kind, stop_at)
        self.memory = [0.0]

    def train_dataloader(self):
        return DataLoader(Played(self.memory), 4)

    def on_train_batch_start(self, batch, batch_idx):
        self.memory.append(float(torch.rand(())))

    def on_train_end(self):
        print("remembered", len(self.memory))


@pytest.mark.thorough
def test_a_stream_that_training_feeds_goes_on_with_what_the_module_has():
    train("broken", "none", stop_at=9, module=Plays)
    output = resume()
    assert "draws on the module" in output
    assert "remembered 61" in output
