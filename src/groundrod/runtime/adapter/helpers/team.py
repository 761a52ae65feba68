"""Hand batches to helpers ahead of time. This process stays the one that runs the user's code.

What a helper has logged or added to a metric is done here, in the batch's turn. If a batch has done
any more there, that is thrown away with the helper, and this process computes it and all the rest.
"""

import io
import multiprocessing
import sys
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from ...parallel.packing import pack, unpack
from ..compat.detached import pickled_alone
from ..compat.metric_states import add_share
from ..state.held import Held
from . import worker

T = TypeVar("T")


@dataclass(frozen=True)
class Devices:
    further: tuple[torch.device, ...]
    # Helpers take seconds to start. So they may be started only once it has gone on for so long.
    after: float = 0


class Team:
    def __init__(self, devices: Devices) -> None:
        self._devices, self._began = devices, time.monotonic()
        self.job: worker.Job | None = None  # set it once the first batch has shown how to call
        self._pools: list[ProcessPoolExecutor] = []
        self._ready: list[Future[None]] = []
        self._pending: dict[Hashable, Future[Any]] = {}
        self._is_over = not devices.further

    def ahead(
        self, items: Iterable[T], offer: Callable[[T], tuple[Any, tuple[int, ...]]]
    ) -> Iterator[T]:
        """Yield the items. `offer` gives an item's batch, and the numbers that its step takes."""
        waiting: deque[T] = deque()
        for turn, item in enumerate(items):
            waiting.append(item)
            place = turn % (1 + len(self._devices.further))
            if self._is_at_work() and place:
                batch, numbers = offer(item)
                self._try(self._submit, place - 1, batch, numbers)
            while len(waiting) > (2 * len(self._pools) + 1 if self._pools else 0):
                yield waiting.popleft()
        yield from waiting

    def _submit(self, place: int, batch: Any, numbers: tuple[int, ...]) -> None:
        self._pending[numbers] = self._pools[place].submit(worker.compute, pack(batch), numbers)

    def _is_at_work(self) -> bool:
        is_due = self.job and time.monotonic() - self._began >= self._devices.after
        if is_due and not (self._pools or self._is_over):
            self._try(self._start)
        return bool(self._pools) and (
            not self._devices.after or all(it.done() for it in self._ready)
        )

    def _start(self) -> None:
        assert self.job
        with pickled_alone(self.job.module):
            torch.save(self.job, file := io.BytesIO())
        job = file.getvalue(), self.job.module.device
        self._held = Held(self.job.module, copies=False)
        spawn = multiprocessing.get_context("spawn")
        self._pools = [ProcessPoolExecutor(1, spawn) for _ in self._devices.further]
        pairs = zip(self._pools, self._devices.further, strict=True)
        self._ready = [pool.submit(worker.start, *job, device) for pool, device in pairs]

    def _try(self, action: Callable[..., T], *args: Any) -> T | None:
        try:
            return action(*args)
        except Exception as error:  # this process raises it again, if the batch is at fault
            self.close(f"a further device gets {type(error).__name__}: {error}")
            return None

    def result(self, numbers: tuple[int, ...], compute: Callable[[], Any]) -> Any:
        if self._pools and (changed := self._held.changed()):
            self.close(f"its batches change {changed[0].path}")
        future = self._pending.pop(numbers, None)
        done = future and self._try(self._received, future)
        if done and done.but:
            self.close(done.but)
        if not done or done.but:
            return compute()
        assert self.job
        for path, share in done.metrics.items():
            add_share(self._held.metrics[path], share)
        for name, value, args, kwargs in done.logs:
            logged = self._held.metrics[value.path] if isinstance(value, worker.MetricAt) else value
            self.job.module.log(name, logged, *args, **kwargs)
        return done.output

    def _received(self, future: Future[Any]) -> worker.Done:
        assert self.job
        for started in self._ready:
            started.result()
        done: worker.Done = unpack(future.result(), self.job.module.device)
        return done

    def close(self, reason: str | None = None) -> None:
        if reason and not self._is_over:
            print(f"note: one device computes the batches, because {reason}.", file=sys.stderr)
        self._is_over, pools, self._pools = True, self._pools, []
        self._pending.clear()
        for pool in pools:
            pool.shutdown(cancel_futures=True)
