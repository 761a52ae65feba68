"""Take the `state_dict` of a stream between two batches, wherever it is read, and load it."""

import inspect
import pickle
import time
from contextlib import suppress
from typing import Any, TypedDict

import numpy as np
import torch
from torch.utils.data import DataLoader

from ...parallel.dealt_stream import DealtStream
from .stream_attributes import StreamAttributes

_SHARE_OF_THE_TIME, _LONGEST_STRIDE, _MOST_BYTES_OF_A_WORKER = 0.02, 1024, 2**16


class OwnState(TypedDict):
    """This is part of the run format."""

    state: Any
    changed: list[str] | None  # the paths of the attributes that had changed by then


def is_stateful(stream: Any) -> bool:
    if isinstance(stream, DealtStream):
        return is_stateful(stream.stream)
    try:
        inspect.signature(stream.state_dict).bind()
    except (AttributeError, TypeError, ValueError):
        return False
    return hasattr(stream, "load_state_dict")


def holder_of(loader: Any) -> Any:
    """Return the loader or its dataset, if one has a state. Ours can mend a worker that lasts."""
    dataset = loader.dataset if isinstance(loader, DataLoader) else None
    order = (dataset, loader) if getattr(loader, "persistent_workers", False) else (loader, dataset)
    return next(filter(is_stateful, order), None)


class Marking:
    def __init__(self, holder: Any, attributes: StreamAttributes) -> None:
        self._holder, self._attributes = holder, attributes
        self._stride, self._latest = 1, time.perf_counter()
        self._expected: set[str] | None = None  # the changes, after a load

    def take(self, turn: int) -> bytes | None:
        """Return the state, at as many turns as cost little. Workers meet at powers of two."""
        if not turn or turn % self._stride:
            return None
        began, taken = time.perf_counter(), None
        with suppress(Exception):  # the stream is then read again from its start
            state = self._holder.state_dict()
            taken = pickle.dumps(OwnState(state=state, changed=self._attributes.changed()))
        earlier, self._latest = self._latest, time.perf_counter()
        share = (self._latest - began) / (self._latest - earlier or 1)
        if share > _SHARE_OF_THE_TIME:
            self._stride = min(2 * self._stride, _LONGEST_STRIDE)
        elif share < _SHARE_OF_THE_TIME / 4:
            self._stride = max(self._stride // 2, 1)
        return taken

    def load(self, own: OwnState) -> None:
        if own["changed"] is not None:
            self._expected = {*self._attributes.changed(), *own["changed"]}
        self._holder.load_state_dict(pickle.loads(pickle.dumps(own["state"])))

    def after_a_batch(self) -> None:
        """Drop what only loading has left, or the stream might start each later pass there too."""
        if self._expected is not None:
            self._attributes.undo({*self._attributes.changed()} - self._expected)
            self._expected = None


class WorkersMarks:
    """Brings the states of a dataset's copies from the workers, in shared memory, and back."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        shape = loader.num_workers, (loader.prefetch_factor or 2) + 3
        self._bytes = torch.zeros(*shape, _MOST_BYTES_OF_A_WORKER, dtype=torch.uint8)
        self._heads = torch.zeros(*shape, 2, dtype=torch.int64)  # a batch's number, and a length
        self._bytes.share_memory_()
        self._heads.share_memory_()
        self.to_load: list[OwnState] = []  # by the workers that start now

    def start(self, dataset: object, worker: int) -> None:
        self._worker, self._marking = worker, Marking(dataset, StreamAttributes(dataset))
        if self.to_load:
            self._marking.load(self.to_load[worker])

    def before_turn(self, turn: int, identity: int) -> None:
        """In a worker. `identity` is that of the round."""
        if turn:
            self._marking.after_a_batch()
        if (taken := self._marking.take(turn)) and len(taken) <= _MOST_BYTES_OF_A_WORKER:
            place = self._worker, turn % self._heads.shape[1]
            self._bytes[place].numpy()[: len(taken)] = np.frombuffer(taken, np.uint8)
            self._heads[place].numpy()[:] = identity, len(taken)

    def of_a_turn(self, turn: int, identity: int) -> list[bytes]:
        """In the rank, when that turn's batches have all come."""
        slot = turn % self._heads.shape[1]
        heads = self._heads[:, slot].tolist()
        if any(head != identity for head, _ in heads):
            return []
        return [self._bytes[n, slot, :size].numpy().tobytes() for n, (_, size) in enumerate(heads)]
