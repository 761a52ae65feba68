"""Notice ranks whose datasets differ, although they take turns at one loader's batches."""

import math
import zlib
from collections.abc import Iterator, Mapping, Sized
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch.utils.data import DataLoader, Subset

from ...common.user_code import defined_at
from ...parallel import peers
from ...parallel.seeded_indices import for_a_worker, for_this_process
from ..compat import loop_events, loop_state
from ..safeguards.alarm import Alarm
from .attribute_state import AttributeState
from .callback import schedule_of

_ROWS = 6
_ROUNDING = 1e-4  # between nodes whose processors differ
Row = tuple[list[float], list[int]]  # sums over its numbers, and checksums of its texts


class SameData(Callback, loop_events.LoopListener):
    def __init__(self, alarm: Alarm) -> None:
        self._alarm = alarm

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._trainer, self._compared = trainer, set[str]()
        loop_events.listen(trainer, self)

    def after_training_loaders(self) -> None:
        self._compare("train_dataloader", loop_state.train_loaders(self._trainer))

    def before_validation_loaders(self) -> None:
        self._compare("val_dataloader", loop_state.validation_loaders(self._trainer))

    def _compare(self, hook: str, loaders: list[Any]) -> None:
        for loader in loaders if hook not in self._compared else ():
            schedule = schedule_of(loader)
            if schedule is not None and schedule.has_rules and (found := _difference(loader)):
                owner = vars(self._trainer).get("datamodule") or self._trainer.lightning_module
                dataset = loader.dataset
                while isinstance(dataset, Subset):
                    dataset = dataset.dataset
                where = defined_at(getattr(owner, hook)) or defined_at(type(dataset)) or hook
                self._alarm.error(
                    f"data of {hook}",
                    f"the ranks have different data: {found}.\n  They take turns at the batches "
                    f"of the loader from {where}, so each needs the whole of the same dataset.",
                    "the same files, split and vocabulary on every rank. If each is meant to have "
                    "data of its own: trainer.use_distributed_sampler=false",
                    where,
                )
        self._compared.add(hook)


def _difference(loader: DataLoader[Any]) -> str | None:
    """All ranks call this together."""
    lengths = peers.gather(len(loader.dataset) if isinstance(loader.dataset, Sized) else 0)
    for rank, length in enumerate(lengths):
        if length != lengths[0]:
            return f"the dataset has {lengths[0]} rows on rank 0, and {length} on rank {rank}"
    indices = (
        sorted({(lengths[0] - 1) * it // (_ROWS - 1) for it in range(_ROWS)}) if lengths[0] else []
    )
    ranks = peers.gather(own := _read(loader, indices))
    if all(_alike(*pair) for it in ranks for pair in zip(ranks[0], it, strict=True)):
        return None
    # A row that changes by itself says nothing, as under an augmentation that no seed controls.
    repeats = peers.gather([*map(_alike, own, _read(loader, indices))])
    for place, index in enumerate(indices if all(map(all, repeats)) else ()):
        for rank, rows in enumerate(ranks):
            if not _alike(ranks[0][place], rows[place]):
                return f"row {index} of the dataset is another on rank {rank} than on rank 0"
    return None


def _read(loader: DataLoader[Any], indices: list[int]) -> list[Row | None]:
    """Use a worker if the loader does, since a dataset may open files in its first read."""
    hand_over = for_a_worker if loader.num_workers else for_this_process
    is_batched = loader.batch_sampler is not None
    wanted = (hand_over([it] if is_batched else it, (0, it)) for it in indices)
    rows = DataLoader(
        loader.dataset,
        **({"batch_sampler": wanted} if is_batched else {"sampler": wanted, "batch_size": None}),
        num_workers=min(1, loader.num_workers),
        collate_fn=loader.collate_fn,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        generator=torch.Generator(),
    )
    state = AttributeState(
        {"dataset": loader.dataset, "collate": loader.collate_fn}, loader.dataset
    )
    before = state.get()
    try:
        return [_outline(it) for it in rows]
    except Exception:  # it takes other keys, or more rows at once. Training shows a real error.
        return [None] * len(indices)
    finally:
        state.set(before)


def _outline(row: Any) -> Row:
    numbers, texts = [], []
    for part in _parts(row):
        if isinstance(part, str):
            texts.append(zlib.crc32(part.encode(errors="replace")))
        else:
            values = (
                torch.as_tensor(part)
                .detach()
                .to_dense()
                .cpu()
                .double()
                .flatten()
                .nan_to_num(0, 0, 0)
            )
            weights = torch.linspace(1, 2, len(values), dtype=values.dtype)
            numbers += [
                len(values),
                float(values.abs().sum()),
                float((values * weights).abs().sum()),
            ]
    return numbers, texts


def _parts(row: Any, depth: int = 0) -> Iterator[Any]:
    if isinstance(row, torch.Tensor | str | int | float):
        yield row
    elif isinstance(row, np.ndarray):
        yield from [row.astype(float)] if row.dtype.kind in "biuf" else []
    elif depth < 6:
        members = row if isinstance(row, Mapping | list | tuple) else getattr(row, "__dict__", ())
        for each in members.values() if isinstance(members, Mapping) else members:
            yield from _parts(each, depth + 1)


def _alike(first: Row | None, second: Row | None) -> bool:
    """Texts beside numbers don't count, since a file's path may be each node's own."""
    if first is None or second is None:
        return True
    pairs = zip(first[0], second[0], strict=False)
    same = len(first[0]) == len(second[0]) and all(
        math.isclose(*it, rel_tol=_ROUNDING) for it in pairs
    )
    return same and (bool(first[0]) or first[1] == second[1])
