"""`run.init_from`: start from the weights of a checkpoint or a safetensors file, or from a part."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden

from ..common.errors import Refusal
from ..common.project import short_path
from .checkpointing import shards
from .checkpointing.init_parts import Parts
from .checkpointing.reading import read_checkpoint
from .checkpointing.weights import match_keys, plainly_named, require_fit
from .compat.modules import COMPILED_PREFIX, without_wrappers
from .compat.patching import deferred, wrap
from .compat.strategies import SHARDING
from .sharded_strategy import Sharding

_FOR_A_PART = "the same architecture, or run.init_parts={encoder: backbone} for a part of it"


class InitialWeights(Callback):
    """Loads them once the module is whole, which may be only after its setup()."""

    def __init__(self, path: Path, parts: Mapping[str, Any] | None) -> None:
        self._path, self._is_a_checkpoint = path, path.suffix.lower() != ".safetensors"
        self._parts = parts if parts is not None or self._is_a_checkpoint else {".": "."}

    def check(self, model: LightningModule) -> None:
        """Refuse what can be refused before the run has begun."""
        checkpoint = self._read()
        if self._parts is None:
            return require_fit(model, checkpoint, self._path, _FOR_A_PART)
        parts = Parts(self._parts, plainly_named(checkpoint["state_dict"]), short_path(self._path))
        if not any(is_overridden(it, model) for it in ("setup", "configure_model")):
            parts.match(plainly_named(model.state_dict()), _tied(model))
        return None

    def _read(self) -> dict[str, Any]:
        if self._is_a_checkpoint:
            return read_checkpoint(self._path)
        from safetensors import SafetensorError
        from safetensors.torch import load_file

        try:
            return {"state_dict": load_file(self._path)}
        except (SafetensorError, OSError) as error:
            raise Refusal(f"{short_path(self._path)} is no safetensors file: {error}") from None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.join(trainer)

    def join(self, trainer: Trainer) -> None:
        """Lightning's finders come before any other callback's on_fit_start."""
        self._trainer: Trainer | None = trainer
        wrap(trainer.strategy, "setup", deferred, self._after)

    def _after(self, set_up: Callable[[], None]) -> None:
        set_up()
        trainer, self._trainer = self._trainer, None
        if trainer:
            self._load(trainer, trainer.lightning_module)

    def _load(self, trainer: Trainer, pl_module: LightningModule) -> None:
        checkpoint, strategy = self._read(), trainer.strategy
        if not isinstance(strategy, SHARDING):
            checkpoint = shards.whole(checkpoint | {"optimizer_states": []})
        if self._parts is None:
            return strategy.load_model_state_dict(checkpoint, pl_module.strict_loading)
        saved, tied = plainly_named(checkpoint["state_dict"]), _tied(pl_module)
        own = strategy.own_shares() if isinstance(strategy, Sharding) else pl_module.state_dict()
        real = {name.replace(COMPILED_PREFIX, ""): name for name in own}
        parts, own = Parts(self._parts, saved, short_path(self._path)), plainly_named(own)
        found = parts.match(own, tied)
        weights = {name: saved[it] for name, it in found.items()}
        for names in tied:  # of which a safetensors file has only one
            if given := [weights[it] for it in names if it in weights]:
                weights |= dict.fromkeys((it for it in names if it in own), given[0])
        description = parts.describe(own, found, [*weights])
        weights = {real.get(name, name): it for name, it in weights.items()}
        if not isinstance(strategy, SHARDING):
            match_keys(pl_module, weights)
        strategy.load_model_state_dict({"state_dict": weights}, strict=False)
        return trainer.print(description, flush=True)


def _tied(model: LightningModule) -> list[list[str]]:
    names = defaultdict(list)
    for name, weight in model.named_parameters(remove_duplicate=False):
        names[id(weight)].append(without_wrappers(name).replace(COMPILED_PREFIX, ""))
    return [it for it in names.values() if len(it) > 1]
