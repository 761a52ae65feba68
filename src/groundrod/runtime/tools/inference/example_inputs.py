"""Inputs like a module's example, in the other sizes that the module takes."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import count, islice
from math import prod
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

CHECKED_BATCHES = (1, 2, 7)
_SCANNED = (*range(1024), *(2**power + it for power in range(10, 17) for it in (0, 1)))
_MOST_VALUES = 2**23
Axis = tuple[int, int]  # the number of a tensor among the inputs, and one of its dimensions
Sizes = Mapping[Axis, int]
Call = tuple[tuple[Any, ...], dict[str, Any]]


class Example:
    def __init__(self, model: Callable[..., Any], example: Any) -> None:
        self._model, self._example, self.shapes = model, example, list[torch.Size]()
        apply_to_collection(example, Tensor, lambda it: self.shapes.append(it.shape))
        self.others: list[Sizes] = []  # that the module has been seen to take
        for axes, size in self._candidates():
            for tried in ((size - 1, size // 2), (size + 1, 2 * size)):
                sizes = (dict.fromkeys(axes, it) for it in tried if it > 1)
                self.others += islice((it for it in sizes if self._takes(it)), 1)

    def _candidates(self) -> Iterator[tuple[list[Axis], int]]:
        """Dimensions of one size may have to change together, as a text's and its mask's."""
        sizes = {(n, d): it[d] for n, it in enumerate(self.shapes) for d in range(1, len(it))}
        found: dict[tuple[Axis, ...], int] = {}
        for axis, size in sizes.items():
            equal = [it for it in sizes if sizes[it] == size]
            for shared in (slice(0), slice(0, 1), slice(1, 2), slice(2)):
                found[(*(it for it in equal if it[shared] == axis[shared]),)] = size
        return (([*axes], size) for axes, size in found.items() if size)

    def _takes(self, sizes: Sizes) -> bool:
        arguments, keywords = self.call(2, sizes)
        with suppress(Exception):  # whatever a layer raises at a size that does not fit
            self._model(*arguments, **keywords)
            return True
        return False

    def call(self, batch: int, sizes: Sizes) -> Call:
        """It has noise, since all zeros would prove little."""
        numbers = count()

        def resized(tensor: Tensor) -> Tensor:
            number = next(numbers)
            for dim, own in enumerate(tensor.shape):
                if (size := sizes.get((number, dim), own) if dim else batch) != own:
                    tensor = tensor.index_select(dim, torch.arange(size) % own)
            return (
                tensor + torch.rand_like(tensor) if tensor.is_floating_point() else tensor.clone()
            )

        return _as_a_call(apply_to_collection(self._example, Tensor, resized))

    def attempts(self) -> Iterator[tuple[Sizes, list[Sizes]]]:
        """Yield the sizes at which to trace, and the others that the export must then take.

        A tracer may fix a size that is 1, or that is at the model's limit.
        """
        if self.others:
            ones = {axis: 3 for it in self.others for axis in it if self._size(axis) == 1}
            yield ones, self.others
            yield {**ones, **self.others[0]}, self.others
        yield {}, []

    def _size(self, axis: Axis) -> int:
        return self.shapes[axis[0]][axis[1]]

    def checks(self, others: list[Sizes]) -> Iterator[Call]:
        yield from (self.call(batch, {}) for batch in CHECKED_BATCHES)
        yield from (self.call(2, sizes) for sizes in others)

    def edges(self, program: Callable[..., Any], others: list[Sizes]) -> list[Sizes]:
        """Return the nearest sizes that the module takes, but for which its trace does not hold."""
        edges: list[Sizes] = []
        for axes in dict.fromkeys((*it,) for it in others if not _is_a_part(it, others)):
            own = self._size(axes[0])
            for scan in (range(own, 1, -1), (it for it in _SCANNED if it > own)):
                sizes = (dict.fromkeys(axes, it) for it in scan)
                edge = next((it for it in sizes if self._is_guarded(program, it)), None)
                edges += [edge] if edge and (self._is_huge(edge) or self._takes(edge)) else []
        return edges

    def _blank(self, sizes: Sizes) -> Iterator[list[int]]:
        for number, shape in enumerate(self.shapes):
            yield [sizes.get((number, dim), it) if dim else 2 for dim, it in enumerate(shape)]

    def _is_huge(self, sizes: Sizes) -> bool:
        return sum(map(prod, self._blank(sizes))) > _MOST_VALUES

    def _is_guarded(self, program: Callable[..., Any], sizes: Sizes) -> bool:
        """A program checks its inputs' shapes first. These have no values, so it soon ends."""
        shapes = self._blank(sizes)
        blank = partial(torch.empty, device="meta")
        inputs = apply_to_collection(
            self._example, Tensor, lambda it: blank(next(shapes), dtype=it.dtype)
        )
        arguments, keywords = _as_a_call(inputs)
        try:
            program(*arguments, **keywords)
        except Exception as error:
            return str(error).startswith(("Guard failed", "Expected input", "Runtime assertion"))
        return False

    def verify(
        self, others: list[Sizes], edges: list[Sizes], export: Callable[[Call], Any], model: Any
    ) -> list[Sizes]:
        """Return the `edges` at which it fails. It may also at a mask of another length."""
        if huge := next(filter(self._is_huge, edges), None):
            raise ValueError(f"it may differ at a size of {max(huge.values())}, too large to try.")
        tried, failed = [*[{}] * len(CHECKED_BATCHES), *others, *edges], []
        for call, sizes in zip(self.checks([*others, *edges]), tried, strict=True):
            try:
                found = export(call)
            except Exception:
                if not (sizes in edges or (sizes and _is_a_part(sizes, others))):
                    raise
                failed += [sizes] * (sizes in edges)
            else:
                torch.testing.assert_close(found, model(call), rtol=1e-4, atol=1e-4)
        return failed

    def free_dims(self, call: Call, others: list[Sizes]) -> dict[int, list[int]]:
        """Return those of each tensor of the call, by the tensor's id."""
        tensors: list[Tensor] = []
        apply_to_collection(call, Tensor, tensors.append)
        free = {axis for it in others for axis in it}
        return {
            id(it): [dim for dim in range(it.ndim) if not dim or (number, dim) in free]
            for number, it in enumerate(tensors)
        }

    def describe(self, others: list[Sizes], edges: list[Sizes], reason: str) -> str:
        """`reason` is why the first attempt failed, if it did."""
        if self.others and not others:
            return f"note: it takes only the example's sizes. With others, {reason}"
        free = {axis for it in others for axis in it}
        shapes = (
            [
                str(size) if dim and (number, dim) not in free else "any"
                for dim, size in enumerate(it)
            ]
            for number, it in enumerate(self.shapes)
        )
        line = f"It takes the shape [{'] and ['.join(map(', '.join, shapes))}]."
        if sizes := " and at ".join(str(max(it.values())) for it in edges):
            line += f"\nnote: it fails at a size of {sizes}, although the module takes that."
        return line


def _is_a_part(sizes: Sizes, others: list[Sizes]) -> bool:
    return any({*sizes} < {*it} for it in others)


def _as_a_call(inputs: Any) -> Call:
    if isinstance(inputs, dict):
        return (), inputs
    return inputs if isinstance(inputs, tuple) else (inputs,), {}
