"""Put a checkpoint's weights into a model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch.nn.parameter import is_lazy

from ...common.errors import Refusal
from ...common.project import short_path
from ..compat.modules import COMPILED_PREFIX
from .pruned_state import match_pruning

_AS_TRAINED = "leaving the model's architecture as it was trained"


def require_fit(
    model: LightningModule, checkpoint: dict[str, Any], path: Path, fix: str = _AS_TRAINED
) -> None:
    """Refuse weights that don't fit what the model has so far. It may build more in setup()."""
    weights = dict(checkpoint["state_dict"])
    match_keys(model, weights)
    parameters = dict(model.named_parameters())
    for name, tensor in model.state_dict().items():
        saved = weights.get(name)
        if is_lazy(tensor) or not isinstance(tensor, torch.Tensor) or not model.strict_loading:
            continue
        if saved is None or (saved.shape != tensor.shape and name in parameters):
            raise Refusal(f"the model's {name} does not fit {short_path(path)}.", fix)


def match_keys(model: torch.nn.Module, weights: dict[str, Any], *_: Any) -> None:
    """Rename `weights` so that they fit whether or not a part is compiled or pruned.

    An empty buffer, such as a memory bank, gets the size to which training has grown it.
    """
    names = [name for name, _ in (*model.named_parameters(), *model.named_buffers())]
    own = {name.replace(COMPILED_PREFIX, ""): name for name in names}
    for name in list(weights):
        weights[own.get(name.replace(COMPILED_PREFIX, ""), name)] = weights.pop(name)
    match_pruning(model, weights)
    resize_buffers(model, weights, only_empty=True)


def plainly_named(weights: Mapping[str, Any]) -> dict[str, Any]:
    """Return them as if nothing were compiled or pruned."""
    plain = {name.replace(COMPILED_PREFIX, ""): it for name, it in weights.items()}
    match_pruning(torch.nn.Module(), plain)
    return plain


def resize_buffers(
    model: torch.nn.Module, weights: dict[str, Any], *_: Any, only_empty: bool = False
) -> None:
    for name, buffer in model.named_buffers():
        saved = weights.get(name)
        differs = (
            isinstance(saved, torch.Tensor) and not is_lazy(buffer) and saved.shape != buffer.shape
        )
        if differs and not (only_empty and buffer.numel()):
            buffer.data = buffer.new_empty(weights[name].shape)


def misfit(error: RuntimeError) -> Refusal:
    """Turn torch's complaint about weights that don't fit into a refusal."""
    return Refusal(
        f"the checkpoint does not fit the model. {' '.join(str(error).split())[:600]}",
        _AS_TRAINED,
    )
