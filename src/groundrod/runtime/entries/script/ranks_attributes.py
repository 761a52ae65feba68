"""Bring the plain attributes that rank 0 has changed in a fit back into the script's process."""

import hashlib
import io
import pickle
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.loggers import Logger
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset
from torchmetrics import Metric

from ...adapter.compat import loop_events
from ...adapter.compat.trainer import callbacks_of
from ...common.project import RUNTIME

# A copy of one of these would take the place of an object that others refer to.
_LIGHTNINGS = (Trainer, Callback, Logger, LightningDataModule)
_LIVE = (*_LIGHTNINGS, nn.Module, nn.Parameter, Optimizer, DataLoader, Dataset)
_BEFORE_THE_END, _AT_THE_END = "before-the-end", "at-the-end"


class _AtTheEnd(Callback, loop_events.LoopListener):
    """The script's process runs `on_train_end` again, which must find what it found in rank 0."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":  # and not a test that a hook has started
            self._trainer = trainer
            loop_events.listen(trainer, self)

    def before_train_end(self) -> None:
        self.exchange(self._trainer, _BEFORE_THE_END)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self.exchange(trainer, _AT_THE_END)

    def exchange(self, trainer: Trainer, moment: str = _AT_THE_END) -> None:
        raise NotImplementedError


class SendAttributes(_AtTheEnd):
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage == "fit" and trainer.local_rank == 0:
            self._at_first = {key: (it, _digest(it)) for key, it in _attributes(trainer)}

    def exchange(self, trainer: Trainer, moment: str = _AT_THE_END) -> None:
        if trainer.local_rank:
            return
        changed = {}
        for key, value in _attributes(trainer):
            first, then = self._at_first.get(key, (None, None))
            if _digest(value) not in (None, then):
                _Pickler(content := io.BytesIO()).dump(value)
                changed[key] = content.getvalue(), value is first
        (self._folder / moment).write_bytes(pickle.dumps(changed))


class ReceiveAttributes(_AtTheEnd):
    def exchange(self, trainer: Trainer, moment: str = _AT_THE_END) -> None:
        path, owners = self._folder / moment, dict(_owners(trainer))
        changed = pickle.loads(path.read_bytes()) if path.exists() else {}
        for (owner, name), (content, in_place) in changed.items():
            with suppress(Exception):  # such as a class that only the rank has defined
                attributes, value = vars(owners[owner]), pickle.loads(content)
                if not (in_place and _refill(attributes.get(name), value)):
                    attributes[name] = value


def _owners(trainer: Trainer) -> Iterator[tuple[str, object]]:
    modules = trainer.lightning_module.named_modules(prefix="model")
    yield from ((path, it) for path, it in modules if not isinstance(it, Metric))
    if (data := getattr(trainer, "datamodule", None)) is not None:
        yield "data", data
    seen: Counter[str] = Counter()
    for callback in (it for it in callbacks_of(trainer) if not _is_ours(it)):
        seen[name := type(callback).__qualname__] += 1
        yield f"callbacks.{name}.{seen[name]}", callback


def _attributes(trainer: Trainer) -> Iterator[tuple[tuple[str, str], Any]]:
    """Leave out what torch and Lightning keep for themselves, such as the device."""
    theirs = vars(LightningModule()).keys()
    for path, owner in _owners(trainer):
        stock = type(owner).__module__.startswith(("lightning.", "torch."))
        for name, value in vars(owner).items():
            private = stock and name.startswith("_")
            if not (private or (isinstance(owner, nn.Module) and name in theirs)):
                yield (path, name), value


def _is_ours(value: object) -> bool:
    return type(value).__module__.startswith(f"{RUNTIME}.")


class _Pickler(pickle.Pickler):
    """Raises for all but plain data, and gives equal tensors equal bytes."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, _LIVE) or _is_ours(value):
            raise TypeError(type(value))
        if not isinstance(value, Tensor):
            return NotImplemented
        raw = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
        return _tensor, (raw, value.dtype, tuple(value.shape), str(value.device))


def _tensor(raw: Any, dtype: torch.dtype, shape: tuple[int, ...], device: str) -> Tensor:
    tensor = torch.empty(shape, dtype=dtype)
    tensor.reshape(-1).view(torch.uint8).numpy()[:] = raw
    return tensor.to(device)


def _digest(value: Any) -> bytes | None:
    """Return None for what can't be sent."""
    digest = hashlib.sha256()
    with suppress(Exception):  # whatever an object's own pickling raises
        _Pickler(SimpleNamespace(write=digest.update)).dump(value)
        return digest.digest()
    return None


def _refill(old: Any, new: Any) -> bool:
    """Change the object itself, as the rank has, since the script may have another name for it."""
    if (kind := type(old)) is not type(new):
        return False
    if isinstance(old, Tensor | np.ndarray):
        if fits := (old.shape, old.dtype) == (new.shape, new.dtype):
            (old.detach() if isinstance(old, Tensor) else old)[...] = new
        return bool(fits)
    if isinstance(old, list | deque):
        old.clear()
        old.extend(new)
    elif isinstance(old, dict | set):
        old.clear()
        old.update(new)
    elif hasattr(old, "__dict__") and not any("__reduce__" in vars(it) for it in kind.__mro__[:-1]):
        vars(old).update(vars(new))  # which is then all its state
    else:
        return False
    return True
