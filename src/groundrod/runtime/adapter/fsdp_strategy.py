"""Lightning's FSDP strategy, restoring a checkpoint by the same steps as the other strategies."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from lightning.pytorch.strategies import FSDPStrategy
from torch.optim import Optimizer

from .compat import strategy_settings
from .compat.modules import without_wrappers
from .compat.unwrapping import unwrap
from .sharded_strategy import Sharding, shaped_like


class ResumableFSDP(Sharding, FSDPStrategy):
    def setup_environment(self) -> None:
        self.is_whole = False
        super().setup_environment()

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        assert self.model
        from torch.distributed.fsdp import FullyShardedDataParallel

        with self._in_shards():
            weights = self.model.state_dict()
            for optimizer, saved in zip(
                self.optimizers, checkpoint["optimizer_states"], strict=False
            ):
                named = self._by_name(optimizer, saved)
                named["state"] = shaped_like(named["state"], weights.__getitem__)
                own = FullyShardedDataParallel.optim_state_dict_to_load(
                    self.model, optimizer, named
                )
                optimizer.load_state_dict(own)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        assert self.model
        if self._saves_a_folder:
            return super().lightning_module_state_dict()
        with self._with_states(self.saves_shards):
            return self.model.state_dict()

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """Return it numbered as the optimizer itself would. Only rank 0 gets a whole one."""
        assert self.model
        from torch.distributed.fsdp import FullyShardedDataParallel

        if self._saves_a_folder:
            return super().optimizer_state(optimizer)
        if not FullyShardedDataParallel.fsdp_modules(self.model):
            return optimizer.state_dict()
        with self._with_states(self.saves_shards):
            state = FullyShardedDataParallel.optim_state_dict(self.model, optimizer)
        if not (self.is_global_zero or self.saves_shards):
            return {}
        names = (name for group in state["param_groups"] for name in group["params"])
        return _rekeyed(state, {name: number for number, name in enumerate(names)})

    @property
    def _saves_a_folder(self) -> bool:
        return strategy_settings.read(self).saves_shards and not self.is_whole

    def make_whole(self) -> None:
        assert self.model
        assert self.lightning_module
        with strategy_settings.saving_whole_files(self):
            states = {it: self.optimizer_state(it) for it in self.optimizers}
        self.is_whole = True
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

    def _in_shards(self) -> AbstractContextManager[Any]:
        return self._with_states(sharded=True)

    def _with_states(self, sharded: bool) -> AbstractContextManager[Any]:
        """Within the block, a state_dict has this rank's shares, or else all on rank 0."""
        assert self.model
        from torch.distributed import fsdp  # which takes long, and only these runs need

        if not fsdp.FullyShardedDataParallel.fsdp_modules(self.model):  # after `make_whole`
            return nullcontext()
        within = partial(fsdp.FullyShardedDataParallel.state_dict_type, self.model)
        # Offloading from the CPU would read from a buffer that is reused, or freed.
        offload = self.root_device.type != "cpu"
        if sharded:
            return within(
                fsdp.StateDictType.SHARDED_STATE_DICT,
                fsdp.ShardedStateDictConfig(offload),
                fsdp.ShardedOptimStateDictConfig(offload),
            )
        return within(
            fsdp.StateDictType.FULL_STATE_DICT,
            fsdp.FullStateDictConfig(offload, rank0_only=True),
            fsdp.FullOptimStateDictConfig(offload, rank0_only=True),
        )


def _rekeyed(state: dict[str, Any], keys: dict[Any, Any]) -> dict[str, Any]:
    groups = [it | {"params": [keys[key] for key in it["params"]]} for it in state["param_groups"]]
    return {"state": {keys[key]: it for key, it in state["state"].items()}, "param_groups": groups}
