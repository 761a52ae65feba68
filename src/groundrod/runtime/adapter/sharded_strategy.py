"""What the strategies that shard a model have in common: how they save and restore it.

Lightning's own load as they read, before any hook has seen the checkpoint, and with pickle. They
also write a folder of shards in place, so a kill can leave half of one.
"""

import copy
import secrets
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import ModelParallelStrategy, ParallelStrategy
from torch import Tensor
from torch.optim import Optimizer

from ..parallel import peers
from .checkpointing import shards
from .checkpointing.files import AtomicCheckpointIO, explaining
from .checkpointing.weights import match_keys, misfit
from .compat import strategy_settings
from .compat.modules import is_sharded
from .compat.unwrapping import unshard


class Sharding(ParallelStrategy):
    """It is mixed into a strategy that has been built, so it has no constructor of its own."""

    saves_shards = False  # for the time of one save
    is_whole = False  # after a script's fit
    _all_see: bool | None = None

    @property
    def lightning_restore_optimizer(self) -> bool:
        return True

    def all_ranks_see(self, folder: Path) -> bool:
        """Tell whether they share that folder. All call this together."""
        if self._all_see is None:
            mark = folder / peers.gather(f".shared-{secrets.token_hex(8)}")[0]
            if self.is_global_zero:
                mark.touch()
            peers.total(0)
            self._all_see = all(peers.gather(mark.exists()))
            mark.unlink(missing_ok=True)
        return self._all_see

    @contextmanager
    def saving_in_shards(self, folder: Path) -> Iterator[None]:
        is_ours = isinstance(self.checkpoint_io, AtomicCheckpointIO) and not self.is_whole
        self.saves_shards = is_ours and self.world_size > 1 and self.all_ranks_see(folder)
        try:
            with strategy_settings.saving_whole_files(self):  # if not in our own way
                yield
        finally:
            self.saves_shards = False

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None
    ) -> None:
        if self.saves_shards:
            with explaining(Path(filepath)):
                checkpoint = shards.write(checkpoint, Path(filepath))
        if self.saves_shards or self.is_whole:
            ParallelStrategy.save_checkpoint(self, checkpoint, filepath, storage_options)
        else:
            super().save_checkpoint(checkpoint, filepath, storage_options)

    def load_checkpoint(
        self, checkpoint_path: str | Path, weights_only: bool | None = None
    ) -> dict[str, Any]:
        if Path(checkpoint_path).is_dir():  # one of Lightning's, whose weights it puts in at once
            rest = super().load_checkpoint(checkpoint_path, weights_only)
            return rest | {"state_dict": {}, "optimizer_states": []}
        if isinstance(self.checkpoint_io, AtomicCheckpointIO):
            return self.checkpoint_io.load_without_shards(checkpoint_path, "cpu", weights_only)
        return self.checkpoint_io.load_checkpoint(checkpoint_path, weights_only=weights_only)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        assert self.model
        if not (saved := checkpoint["state_dict"].copy()):
            return
        with self._in_shards():
            own, pairs = self.model.state_dict(), []
            self._match_keys(saved)
            for name in (it for it in saved if it in own and isinstance(saved[it], Tensor)):
                if own[name].size() == saved[name].size():
                    pairs.append((own[name], saved[name]))
                    saved[name] = own[name]
                elif saved[name].is_meta or is_sharded(own[name]):
                    raise misfit(RuntimeError(f"{name} has had the shape {[*saved[name].size()]}."))
            shards.fill(pairs)
            self.model.load_state_dict(saved, strict=strict)

    def own_shares(self) -> dict[str, Any]:
        assert self.model
        with self._in_shards():
            return self.model.state_dict()

    def _match_keys(self, weights: dict[str, Any]) -> None:
        pass

    def _in_shards(self) -> AbstractContextManager[Any]:
        """Within the block, the model's state_dict has this rank's shares."""
        return nullcontext()

    def make_whole(self) -> None:
        """After a fit, leave a plain module on each rank, and whole optimizers on rank 0."""
        raise NotImplementedError


class ResumableFSDP2(Sharding, ModelParallelStrategy):
    """Each rank has batches of its own, so all are data-parallel."""

    def setup_environment(self) -> None:
        self.is_whole = False
        strategy_settings.spread_data_over_all(self)
        super().setup_environment()

    def _match_keys(self, weights: dict[str, Any]) -> None:
        assert self.model
        match_keys(self.model, weights)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        assert self.model
        if self.saves_shards or self.is_whole:
            return self.model.state_dict()
        return super().lightning_module_state_dict()

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        if self.saves_shards or self.is_whole:
            return optimizer.state_dict()
        if strategy_settings.read(self).saves_shards:
            return super().optimizer_state(optimizer)
        # Lightning's would take a step in order to give a new optimizer a state.
        return self._gathered(optimizer)

    def _gathered(self, optimizer: Optimizer) -> dict[str, Any]:
        def gathered(value: Any) -> Any:
            value = value.full_tensor().cpu() if is_sharded(value) else value
            return value if self.is_global_zero else None

        saved = optimizer.state_dict()
        state = {k: {n: gathered(v) for n, v in it.items()} for k, it in saved["state"].items()}
        return saved | {"state": state} if self.is_global_zero else {}

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, saved in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            numbers = (number for it in saved["param_groups"] for number in it["params"])
            own = (weight for it in optimizer.param_groups for weight in it["params"])
            weights = dict(zip(numbers, own, strict=True))
            state = shaped_like(saved["state"], lambda key: weights[key].detach())  # noqa: B023
            optimizer.load_state_dict(saved | {"state": state})

    def make_whole(self) -> None:
        assert self.lightning_module
        states = {it: self._gathered(it) for it in self.optimizers}
        whole, self.is_whole = unshard(self.lightning_module), True
        for optimizer, state in states.items():
            optimizer.state.clear()
            for group in optimizer.param_groups:
                group["params"] = [whole.get(it, it) for it in group["params"]]
            if state:
                optimizer.load_state_dict(state)
        self.lightning_module.cpu()


def release(trainer: Trainer) -> None:
    """Free what only training has needed, whoever may still refer to its Trainer."""
    for optimizer in trainer.optimizers:
        optimizer.state.clear()
        optimizer.zero_grad()


def shaped_like(state: dict[Any, dict[str, Any]], weight_of: Any) -> dict[Any, dict[str, Any]]:
    """Return an optimizer's saved state, in which each value is sharded as its weight is."""
    result, pairs = {key: dict(values) for key, values in state.items()}, []
    for key, values in result.items():
        for name, saved in values.items():
            if isinstance(saved, Tensor) and (saved.is_meta or saved.ndim):
                weight = weight_of(key)
                fits = is_sharded(weight) and weight.size() == saved.size()
                values[name] = (
                    _empty_like(weight, saved.dtype)
                    if fits
                    else torch.empty_like(saved, device="cpu")
                )
                pairs.append((values[name], saved))
    shards.fill(pairs)
    return result


def _empty_like(weight: Any, dtype: torch.dtype) -> Any:
    if not hasattr(weight, "local_shards"):
        return torch.empty_like(weight, dtype=dtype)
    room = copy.deepcopy(weight)
    return room if room.dtype == dtype else room.to(dtype)  # which guesses a device for no shards
