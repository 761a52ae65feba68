"""Inputs like a module's example, in the other sizes that the module takes."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import count, islice
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

CHECKED_BATCHES = (1, 2, 7)
Axis = tuple[int, int]  # the number of a tensor among the inputs, and one of its dimensions
Sizes = Mapping[Axis, int]
Call = tuple[tuple[Any, ...], dict[str, Any]]


class Example:
    def __init__(self, model: Callable[..., Any], example: Any) -> None:
        self._example, self.shapes = example, list[torch.Size]()
        apply_to_collection(example, Tensor, lambda it: self.shapes.append(it.shape))
        self.others: list[Sizes] = []  # that the module has been seen to take
        for axes, size in self._candidates():
            for tried in ((size - 1, size // 2), (size + 1, 2 * size)):
                sizes = (dict.fromkeys(axes, it) for it in tried if it > 1)
                self.others += islice((it for it in sizes if self._takes(model, it)), 1)

    def _candidates(self) -> Iterator[tuple[list[Axis], int]]:
        """Dimensions of one size may have to change together, as a text's and its mask's."""
        sizes = {(n, d): it[d] for n, it in enumerate(self.shapes) for d in range(1, len(it))}
        found: dict[tuple[Axis, ...], int] = {}
        for axis, size in sizes.items():
            equal = [it for it in sizes if sizes[it] == size]
            for shared in (slice(0), slice(0, 1), slice(1, 2), slice(2)):
                found[(*(it for it in equal if it[shared] == axis[shared]),)] = size
        return (([*axes], size) for axes, size in found.items() if size)

    def _takes(self, model: Callable[..., Any], sizes: Sizes) -> bool:
        arguments, keywords = self.call(2, sizes)
        with suppress(Exception):  # whatever a layer raises at a size that does not fit
            model(*arguments, **keywords)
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

        inputs = apply_to_collection(self._example, Tensor, resized)
        if isinstance(inputs, dict):
            return (), inputs
        return inputs if isinstance(inputs, tuple) else (inputs,), {}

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

    def verify(self, others: list[Sizes], export: Callable[[Call], Any], model: Any) -> None:
        """A model may put up with a mask of another length than its text. The export need not."""
        optional = [any({*it} < {*each} for each in others) for it in others]
        optional = [False] * len(CHECKED_BATCHES) + optional
        for call, may_fail in zip(self.checks(others), optional, strict=True):
            try:
                found = export(call)
            except Exception:
                if not may_fail:
                    raise
            else:
                torch.testing.assert_close(found, model(call), rtol=1e-4, atol=1e-4)

    def free_dims(self, call: Call, others: list[Sizes]) -> dict[int, list[int]]:
        """Return those of each tensor of the call, by the tensor's id."""
        tensors: list[Tensor] = []
        apply_to_collection(call, Tensor, tensors.append)
        free = {axis for it in others for axis in it}
        return {
            id(it): [dim for dim in range(it.ndim) if not dim or (number, dim) in free]
            for number, it in enumerate(tensors)
        }

    def describe(self, others: list[Sizes], reason: str) -> str:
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
        return f"It takes the shape [{'] and ['.join(map(', '.join, shapes))}]."
