"""Spread a round's rows evenly, for a step that gathers them and so needs equal sizes. Pure."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


def rows_in(batch: Any) -> int | None:
    """Return None unless all of its parts have a row for each sample."""
    if isinstance(batch, Tensor):
        return len(batch) if batch.ndim else None
    if _is_texts(batch):
        return len(batch)
    if not isinstance(batch, Mapping | list | tuple):
        return None
    counts = {*map(rows_in, batch.values() if isinstance(batch, Mapping) else batch)}
    return counts.pop() if len(counts) == 1 else None


def share_of(batches: list[Any], parts: int, place: int) -> Any:
    """The first rows fill up the last share, as under a DistributedSampler."""
    total = sum(rows_in(it) or 0 for it in batches)
    size = -(-total // parts)
    return _taken(batches, torch.arange(place * size, (place + 1) * size) % total)


def _taken(batches: list[Any], rows: Tensor) -> Any:
    first = batches[0]
    if isinstance(first, Tensor):
        return torch.cat(batches)[rows]
    if _is_texts(first):
        texts = [text for it in batches for text in it]
        return type(first)(texts[it] for it in rows)
    if isinstance(first, Mapping):
        return type(first)({key: _taken([it[key] for it in batches], rows) for key in first})  # type: ignore[call-arg]
    parts = [_taken([*it], rows) for it in zip(*batches, strict=True)]
    return type(first)(*parts) if hasattr(first, "_fields") else type(first)(parts)


def _is_texts(part: Any) -> bool:
    return isinstance(part, list | tuple) and all(isinstance(it, str) for it in part)
