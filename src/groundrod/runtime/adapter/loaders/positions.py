"""Where a rank's training loaders stand, and how they go on from there."""

import copy
from typing import Any, TypedDict

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.seed import isolate_rng

from ...parallel.random_state import get_random_state, set_random_state
from ...parallel.schedule import SamplerPosition
from ..compat import loop_events, loop_state
from ..safeguards import heartbeat
from ..safeguards.alarm import Alarm
from .callback import LoaderSetup, schedule_of
from .stream_log import StreamPosition
from .stream_marks import is_stateful
from .streams import Streams

_CPU = torch.device("cpu")


class LoaderPosition(TypedDict, total=False):
    """Each loader has the keys that apply to it. This is part of the run format."""

    sampler: SamplerPosition
    stream: StreamPosition
    own: Any  # what the state_dict() of another kind of loader gave


class LoaderPositions(loop_events.LoopListener):
    def __init__(self, trainer: Trainer, setup: LoaderSetup, alarm: Alarm) -> None:
        self._trainer, self._setup, self.streams = trainer, setup, Streams(trainer, alarm)
        self._behind: dict[int, Any] = {}
        self._to_watch: list[tuple[int, Any]] = []
        self.made_with: dict[str, Any] = {}  # random numbers, from which a hook may split its data
        loop_events.listen(trainer, self)

    def before_loaders_are_made(self) -> None:
        self.made_with = get_random_state(_CPU)

    def make_as_then(self, random: dict[str, Any], saved: list[LoaderPosition]) -> None:
        """Have the loaders made, in the order and with the random numbers of the earlier launch."""
        with isolate_rng():
            loop_state.make_loaders_of_the_sanity_check(self._trainer)
        if random:
            set_random_state(random, _CPU)
        self._trainer.fit_loop.setup_data()
        for number, log in self._setup.stream_logs.items():
            self.streams.unread(log, self._matched(saved)[number].get("stream"))

    def _loaders(self) -> list[Any]:
        return loop_state.train_loaders(self._trainer)

    def _reader(self, number: int) -> Any:
        return next(iter(self._setup.training_readers[number:]), None)

    def _matched(self, saved: list[LoaderPosition]) -> list[LoaderPosition]:
        """Return a position for each loader, which is empty if their number has changed."""
        return saved if len(saved) == len(self._loaders()) else [{} for _ in self._loaders()]

    def before_epoch(self) -> None:
        ahead = loop_state.fetches_ahead(self._trainer)
        self._to_watch = [
            (number, loader)
            for number, loader in enumerate(self._loaders())
            if ahead and number not in self._setup.stream_logs and is_stateful(loader)
        ]

    def before_fetch(self) -> None:
        """Keep the state from before the batch that Lightning fetches ahead, to find the last."""
        for number, loader in self._to_watch:
            self._behind[number] = copy.deepcopy(loader.state_dict())

    def get(self, batches_over: bool) -> list[LoaderPosition]:
        positions = []
        for number, loader in enumerate(self._loaders()):
            position: LoaderPosition = {}
            if (schedule := schedule_of(loader)) is not None:
                position["sampler"] = schedule.position()
            if log := self._setup.stream_logs.get(number):
                position["stream"] = log.position()
            elif number in self._behind and not batches_over:
                position["own"] = self._behind[number]
            elif is_stateful(loader):
                position["own"] = loader.state_dict()
            positions.append(position)
        return positions

    def set_after_an_epoch(self, saved: list[LoaderPosition]) -> None:
        """Restore what the loaders carry from one epoch into the next."""
        saved = self._matched(saved)
        for number, (loader, position) in enumerate(zip(self._loaders(), saved, strict=True)):
            if log := self._setup.stream_logs.get(number):
                self.streams.set_after_an_epoch(log, position.get("stream"))
            if "own" in position and type(loader).__module__.startswith("torchdata."):
                loader.load_state_dict(position["own"])
                if not position["own"].get("_iterator_finished"):  # else it starts anew by itself
                    iter(loader)  # which uses up the position, and leaves the dataset's state
            if "sampler" in position and (schedule := schedule_of(loader)) is not None:
                schedule.set_state(position["sampler"]["now"])

    def set_within_an_epoch(
        self, saved: list[LoaderPosition], done: int, same_data: bool, same_ranks: bool
    ) -> bool:
        """Go on after `done` items of the readers, and return whether every loader can.

        `same_data` says that those items are the same as at the save. All ranks call this together.
        """
        loaders, saved, positioned = self._loaders(), self._matched(saved), True
        for loader, position in zip(loaders, saved, strict=True):
            if (state := position.get("sampler")) and (schedule := schedule_of(loader)) is not None:
                schedule.set_state(state["at_start"])
                schedule.catch_up(state if same_data and same_ranks else None)
        self._setup.begin_training(loaders)
        with loop_state.fetching_anew(self._trainer, done, heartbeat.current().advance):
            for number, (loader, position) in enumerate(zip(loaders, saved, strict=True)):
                if log := self._setup.stream_logs.get(number):
                    stream, own = position.get("stream"), position.get("own")
                    self.streams.set_within_an_epoch(log, stream, own, done, same_data)
                    continue
                exact = same_data and same_ranks
                if by_itself := exact and "own" in position and is_stateful(loader):
                    loader.load_state_dict(position["own"])
                    self._behind[number] = position["own"]
                if (reader := self._reader(number)) is not None:
                    reader.skip(done, by_itself)
                else:
                    positioned &= by_itself
        return positioned
