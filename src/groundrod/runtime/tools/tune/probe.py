"""Time a task's first steps from within, and note their losses."""

from dataclasses import dataclass
from statistics import median
from time import perf_counter
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.profiler import ProfilerActivity, profile
from torch.utils.data import DataLoader, IterableDataset

from ...adapter.compat import loop_state
from ...adapter.fusing import can_be_fused
from ...adapter.loaders.attribute_state import AttributeState
from ...adapter.memory_format import convolution_weights
from ...common.planning.plan import Plan
from ...common.protocol.channel import ask
from ...common.protocol.messages import Finished
from ...parallel.random_streams import seed_stream
from ..check.take import Observer, observe

_LOSSES = 16
_WARM_STEPS, _WARM_SECONDS = 3, 0.3
_SECONDS, _BLOCK_SECONDS = 1, 0.125
_FEWEST_STEPS = 2
_CPU = torch.device("cpu")
_PRODUCTS = ("convolution", "convolution_backward", "mm", "addmm", "bmm", "baddbmm")


@dataclass(frozen=True)
class Traits:
    """What decides which settings are worth a trial."""

    threads: int
    workers: int
    fixed_workers: str | None  # why their number must stay as it is
    has_convolutions: bool  # that are in the standard layout
    has_fusable_optimizer: bool


@dataclass(frozen=True)
class Shares:
    """Of a step on the CPU. They bound what a setting can gain."""

    optimizer: float
    products: float  # convolutions and matrix products, which a compiler leaves as they are


@dataclass(frozen=True)
class Measurement:
    seconds: float  # of a step
    fetching: float  # the share of that which is spent waiting for the batch
    start_up: float  # seconds from the first batch to the end of its step
    losses: list[float]
    traits: Traits
    shares: Shares | None = None


@dataclass
class _Block:
    steps: int = 0
    seconds: float = 0
    fetching: float = 0
    optimizer: float = 0


class Probe(Observer):
    """Reports from rank 0 as soon as it has seen enough, which ends the take.

    With `other_numbers`, the steps draw other random numbers than they would, and the weights begin
    with other last digits. With `profiles`, one further batch shows the shares of a step.
    """

    def __init__(self, other_numbers: bool = False, profiles: bool = False) -> None:
        self._other_numbers, self._profiles = other_numbers, profiles
        self._profile: profile | None = None
        self._losses: list[float] = []
        self._warm_up, self._blocks = _Block(), [_Block()]
        self._start_up = self._first_batch = self._fetched = self._stepping = 0.0

    def before_training_loaders(self, count: int) -> None:
        self._began = perf_counter()

    def after_training_loaders(self) -> None:
        self._first_batch = self._first_batch or perf_counter() - self._began

    def before_first_epoch(self) -> None:
        self._loaders = loop_state.train_loaders(self.trainer)
        self._traits = _traits(self.trainer, self._loaders)
        weights = self.trainer.lightning_module.parameters() if self._other_numbers else ()
        for weight in (it.data for it in weights if it.is_floating_point() and it.itemsize >= 4):
            weight.mul_(1 + (weight * 1e6).sin().nan_to_num() * 1e-6)  # alike on all ranks

    def before_batch(self) -> None:
        self._began = perf_counter()

    def after_fetch(self, number: int | None) -> None:
        if self._other_numbers and len(self._losses) < _LOSSES:
            seed_stream(torch.initial_seed(), 1)

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        if self._profile:
            self._profile.start()
        self._fetched = perf_counter()

    def on_before_backward(self, trainer: Trainer, module: LightningModule, loss: Tensor) -> None:
        if len(self._losses) < _LOSSES:
            self._losses.append(float(loss.detach().sum()))

    def on_before_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._stepping = perf_counter()

    def after_batch(self) -> None:
        if self._fetched < self._began:  # the loader had ended
            return
        if self._profile:
            self._report(self._blocks, _share_of_products(self._profile, self._fetched))
        if not self._start_up:
            self._first_batch += self._fetched - self._began
            self._start_up = perf_counter() - self._fetched
            return
        # Workers deliver their batches in turns, and have had time to fetch ahead.
        turn, warm_up = max(1, self._traits.workers), self._warm_up
        least = _WARM_STEPS * turn if self._traits.workers else 1
        is_warm = warm_up.steps >= least and warm_up.seconds >= _WARM_SECONDS
        block = self._blocks[-1] if is_warm else warm_up
        block.steps += 1
        seconds = block.seconds + perf_counter() - self._began
        is_full = seconds >= _BLOCK_SECONDS and block.steps % turn == 0
        if (is_full or not is_warm) and self.trainer.lightning_module.device.type != "cpu":
            torch.accelerator.synchronize()
        block.seconds += perf_counter() - self._began
        block.fetching += self._fetched - self._began
        block.optimizer += perf_counter() - self._stepping if self._stepping > self._began else 0
        if is_warm and is_full:
            self._end_block()

    def _end_block(self) -> None:
        trainer, blocks = self.trainer, self._blocks
        if len(blocks) > 1 and sum(it.seconds for it in blocks) >= _SECONDS:
            if self._profiles and trainer.is_global_zero and trainer.strategy.root_device == _CPU:
                self._profile = profile(activities=[ProfilerActivity.CPU])
                return
            self._report(blocks)
        blocks.append(_Block())

    def before_train_end(self) -> None:
        self._report(self._blocks[:-1] or [max(self._warm_up, *self._blocks, key=_steps)])

    def _report(self, blocks: list[_Block], products: float | None = None) -> None:
        if not self.trainer.is_global_zero or sum(map(_steps, blocks)) < _FEWEST_STEPS:
            return
        times = sorted(block.seconds / block.steps for block in blocks)
        # Other programs only ever slow a block down. But workers that are ahead speed one up.
        seconds = median(times if self._traits.workers else times[: (len(times) + 1) // 2])
        fetching = seconds * median(block.fetching / block.seconds for block in blocks)
        restart = self._restart() / self.trainer.num_training_batches
        share = (fetching + restart) / (seconds + restart)
        optimizer = sum(it.optimizer for it in blocks) / sum(it.seconds for it in blocks)
        shares = None if products is None else Shares(optimizer, products)
        seconds += restart
        observe(Measurement(seconds, share, self._start_up, self._losses, self._traits, shares))
        ask(Finished())

    def _restart(self) -> float:
        """Return the seconds that each epoch spends on starting workers."""
        loaders = (it for it in self._loaders if isinstance(it, DataLoader))
        return self._first_batch * any(
            it.num_workers and not it.persistent_workers for it in loaders
        )


def _share_of_products(running: profile, began: float) -> float:
    seconds = perf_counter() - began
    running.stop()
    products = (it for it in running.key_averages() if it.key.removeprefix("aten::") in _PRODUCTS)
    return float(sum(it.cpu_time_total for it in products)) / 1e6 / seconds


def _steps(block: _Block) -> int:
    return block.steps


def _traits(trainer: Trainer, loaders: list[Any]) -> Traits:
    weights, plan = convolution_weights(trainer.lightning_module), Plan.current()
    assert plan
    return Traits(
        threads=plan.threads,
        workers=max(getattr(it, "num_workers", 0) for it in loaders),
        fixed_workers=next(filter(None, map(_needs_its_workers, loaders)), None),
        has_convolutions=any(map(_is_standard, weights)),
        has_fusable_optimizer=any(map(can_be_fused, trainer.optimizers)),
    )


def _is_standard(weight: Tensor) -> bool:
    """Go by the strides, because with one input channel a weight is contiguous in both layouts."""
    return weight.stride() == torch.empty(weight.shape, device="meta").stride()


def _needs_its_workers(loader: object) -> str | None:
    if not isinstance(loader, DataLoader):
        return "the data doesn't come from a DataLoader"
    if isinstance(loader.dataset, IterableDataset):
        return "a stream's batches depend on its workers"
    if AttributeState([loader.dataset, loader.collate_fn], loader.dataset).generators():
        return "the data has a random generator of its own, whose numbers each worker would repeat"
    return None
