"""Lightning's FSDP strategy, restoring a checkpoint by the same steps as the other strategies."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from lightning.pytorch.strategies import FSDPStrategy
from torch.optim import Optimizer

from .compat.modules import without_wrappers
from .compat.unwrapping import unwrap


class ResumableFSDP(FSDPStrategy):
    """Lightning's own loads as it reads, before any hook has seen the checkpoint, and with pickle.

    It also fails on an optimizer that has no state, such as plain SGD.
    """

    @property
    def lightning_restore_optimizer(self) -> bool:
        return True

    def load_checkpoint(
        self, checkpoint_path: str | Path, weights_only: bool | None = None
    ) -> dict[str, Any]:
        return self.checkpoint_io.load_checkpoint(checkpoint_path, weights_only=weights_only)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        assert self.model
        with self._unsharded():
            self.model.load_state_dict(checkpoint["state_dict"], strict=strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        assert self.model
        from torch.distributed.fsdp import FullyShardedDataParallel

        with self._unsharded():
            for optimizer, saved in zip(
                self.optimizers, checkpoint["optimizer_states"], strict=False
            ):
                whole = self._by_name(optimizer, saved)
                own = FullyShardedDataParallel.optim_state_dict_to_load(
                    self.model, optimizer, whole
                )
                optimizer.load_state_dict(own)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        assert self.model
        with self._unsharded(rank0_only=True):
            return self.model.state_dict()

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """Return the whole state on rank 0, numbered as the optimizer itself would."""
        assert self.model
        from torch.distributed.fsdp import FullyShardedDataParallel

        if not FullyShardedDataParallel.fsdp_modules(self.model):
            return optimizer.state_dict()
        with self._unsharded(rank0_only=True):
            whole = FullyShardedDataParallel.optim_state_dict(self.model, optimizer)
        if not self.is_global_zero:
            return {}
        names = (name for group in whole["param_groups"] for name in group["params"])
        numbers = {name: number for number, name in enumerate(names)}
        return _rekeyed(whole, numbers)

    def make_whole(self) -> None:
        """After a fit, leave a plain module on each rank, and whole optimizers on rank 0."""
        assert self.model
        assert self.lightning_module
        states = {it: self.optimizer_state(it) for it in self.optimizers}
        unwrap(self.model, offload=self.root_device.type != "cpu")
        self.model = self.lightning_module.cpu()
        if not self.kwargs.get("use_orig_params"):  # they hold FSDP's flat weights, which are gone
            self.optimizers, self.lr_scheduler_configs = [], []
        for optimizer in self.optimizers:
            optimizer.state.clear()
            if states[optimizer]:
                optimizer.load_state_dict(states[optimizer])

    def _by_name(self, optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        """Key a state by the parameters' names. Its numbers go by their places in the groups."""
        assert self.model
        own = {weight: without_wrappers(name) for name, weight in self.model.named_parameters()}
        names: dict[Any, Any] = {}
        for group, then in zip(optimizer.param_groups, saved["param_groups"], strict=True):
            names |= dict(zip(then["params"], map(own.get, group["params"]), strict=True))
        return _rekeyed(saved, names)

    def _unsharded(self, rank0_only: bool = False) -> AbstractContextManager[Any]:
        assert self.model
        from torch.distributed import fsdp  # which takes long, and only these runs need

        if not fsdp.FullyShardedDataParallel.fsdp_modules(self.model):  # after `make_whole`
            return nullcontext()
        # Offloading from the CPU would read from a buffer that is reused, or freed.
        offload = self.root_device.type != "cpu"
        return fsdp.FullyShardedDataParallel.state_dict_type(
            self.model,
            fsdp.StateDictType.FULL_STATE_DICT,
            fsdp.FullStateDictConfig(offload, rank0_only),
            fsdp.FullOptimStateDictConfig(offload, rank0_only),
        )


def _rekeyed(state: dict[str, Any], keys: dict[Any, Any]) -> dict[str, Any]:
    groups = [it | {"params": [keys[key] for key in it["params"]]} for it in state["param_groups"]]
    return {"state": {keys[key]: it for key, it in state["state"].items()}, "param_groups": groups}
