"""Read and complete the private settings of a strategy that the user's config has built."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any
from unittest.mock import patch

from lightning.fabric.plugins.collectives.torch_collective import default_pg_timeout
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy, ModelParallelStrategy, Strategy
from torch import nn

from .patching import replace


@dataclass(frozen=True)
class Settings:
    start_method: str
    backend: str | None
    wrapper_options: dict[str, Any]  # for DistributedDataParallel
    saves_shards: bool


def read(strategy: Strategy) -> Settings:
    if isinstance(strategy, DDPStrategy):
        options = dict(strategy._ddp_kwargs)
        return Settings(strategy._start_method, strategy.process_group_backend, options, False)
    saves_shards = isinstance(strategy, FSDPStrategy) and strategy._state_dict_type != "full"
    saves_shards |= (
        isinstance(strategy, ModelParallelStrategy) and strategy._save_distributed_checkpoint
    )
    return Settings("popen", getattr(strategy, "process_group_backend", None), {}, saves_shards)


def saving_whole_files(strategy: Strategy) -> AbstractContextManager[Any]:
    if isinstance(strategy, FSDPStrategy):
        return patch.object(strategy, "_state_dict_type", "full")
    return patch.object(strategy, "_save_distributed_checkpoint", False)


def splits_tensors(strategy: ModelParallelStrategy) -> bool:
    """By default it does, over the GPUs of a node."""
    return strategy._tensor_parallel_size != 1


def spread_data_over_all(strategy: ModelParallelStrategy) -> None:
    """The number of devices may be another than at the run's first launch."""
    replace(strategy, "_data_parallel_size", strategy.num_nodes * strategy.num_processes)


def complete(strategy: Strategy, backend: str | None, timeout: timedelta) -> None:
    """Set the planned backend, and our timeout unless the strategy was given one."""
    if isinstance(strategy, DDPStrategy | FSDPStrategy | ModelParallelStrategy):
        replace(strategy, "_process_group_backend", backend)
        if strategy._timeout in (None, default_pg_timeout):
            strategy._timeout = timeout


def wraps_in_its_own_way(strategy: DDPStrategy) -> bool:
    """Tell whether it needs torch's own wrapper, or makes one itself."""
    own = type(strategy)._setup_model is not DDPStrategy._setup_model
    return own or bool(strategy._ddp_kwargs.get("static_graph"))


@contextmanager
def wrapping(strategy: DDPStrategy, ours: Callable[[], nn.Module], group: Any) -> Iterator[None]:
    """Have `configure_ddp` take our wrapper, or else give the strategy's own one `group`."""
    if wraps_in_its_own_way(strategy):
        options = {"process_group": group} | strategy._ddp_kwargs
        with patch.object(strategy, "_ddp_kwargs", options):
            yield
    else:
        with patch.object(strategy, "_setup_model", lambda module: ours()):
            yield
