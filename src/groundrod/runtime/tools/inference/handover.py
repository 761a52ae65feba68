"""Files for someone who lacks this project: the weights alone, and what prepares their inputs."""

import json
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...adapter.checkpointing.plain_data import plain
from ...adapter.checkpointing.weights import plainly_named
from ...adapter.task import Task
from ...common.config import trust
from ...common.config.secrets import Secrets
from ...common.project import short_path
from ...common.storage.atomic_write import partial_of, write_text
from ...common.storage.run_folder import RunFolder
from .restoring import place_for_an_export


def write_weights(model: nn.Module, path: Path) -> dict[str, Any]:
    """Tied weights are stored under each name. Return the part of the state that is no tensor."""
    from safetensors.torch import save_file

    state, tensors, seen = plainly_named(model.state_dict()), {}, set()
    for name in [name for name, it in state.items() if isinstance(it, Tensor)]:
        tensor = state.pop(name).to_dense().contiguous()
        memory = tensor.untyped_storage().data_ptr()
        tensors[name] = tensor.clone() if memory in seen else tensor
        seen.add(memory)
    try:
        save_file(tensors, partial_of(path), {"format": "pt"})
        partial_of(path).replace(path)
    finally:
        partial_of(path).unlink(missing_ok=True)
    return {"extra_state": state}


def write_facts(folder: RunFolder, task: Task, more: dict[str, Any], secrets: Secrets) -> list[str]:
    """The state of the data module has such things as a table's schema."""
    names = folder.read_summary().class_names or task.class_names()
    facts = {"class_names": names, "data": task.data and task.data.state_dict(), **more}
    if not (facts := {key: plain(it) for key, it in facts.items() if it}):
        return []
    text = json.dumps(_listed(facts), indent=2, ensure_ascii=False, default=str, skipkeys=True)
    write_text(path := place_for_an_export(folder, "model.json"), secrets.replaced(text) + "\n")
    trust.remember_file(path)
    return [f"{short_path(path)} has its {' and '.join(facts)}."]


def _listed(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _listed(it) for key, it in value.items()}
    if isinstance(value, list | tuple):
        return [*map(_listed, value)]
    return value.tolist() if isinstance(value, Tensor) else value


@torch.no_grad()
def write_pretrained(folder: RunFolder, task: Task, with_networks: bool) -> list[str]:
    """Have each part that can `save_pretrained` do so, as Hugging Face's can."""
    owners = (vars(it) for it in (task.model, task.data) if it is not None)
    tools = {name: it for each in owners for name, it in each.items() if _saves_itself(it)}
    networks = dict(_networks("", task.model)) if with_networks else {}
    with tempfile.TemporaryDirectory(prefix=".export-", dir=folder.path) as scratch:
        for parts in (tools, networks):  # a network's own config comes last
            kinds = [type(it) for it in {id(it): it for it in parts.values()}.values()]
            for name, part in parts.items():
                is_alone = len(kinds) == 1 if parts is networks else kinds.count(type(part)) == 1
                part.save_pretrained(Path(scratch, "pretrained", "" if is_alone else name))
        for file in [it for it in Path(scratch).rglob("*") if it.is_file()]:
            path = place_for_an_export(folder, file.relative_to(scratch))
            path.parent.mkdir(parents=True, exist_ok=True)
            trust.remember_file(file.replace(path))
    names = ", ".join([*networks, *tools])
    return [
        f"{short_path(folder.path / 'pretrained')} has its {names}, for from_pretrained()."
    ] * bool(names)


def _saves_itself(part: object) -> bool:
    return callable(getattr(type(part), "save_pretrained", None))


def _networks(path: str, module: nn.Module) -> Iterator[tuple[str, Any]]:
    for name, part in module.named_children():
        inner = f"{path}.{name}".lstrip(".")
        yield from [(inner, part)] if _saves_itself(part) else _networks(inner, part)
