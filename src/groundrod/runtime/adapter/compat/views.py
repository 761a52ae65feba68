"""Let code that was written for the standard layout call `view` on `channels_last` tensors."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from ...common.errors import Refusal


class CopyingViews:
    """Replaces `Tensor.view` by one that copies where the layout allows no view.

    `x.view(-1, 320)` after a convolution is the usual case. A copy means the same as a view until
    one of the two tensors is written to, so `check` refuses that.
    """

    def __init__(self) -> None:
        self._copies: list[tuple[Tensor, int, Tensor, int]] = []

    @contextmanager
    def installed(self) -> Iterator[None]:
        stock = Tensor.view

        def view(tensor: Tensor, *shape: Any, **options: Any) -> Tensor:
            # It must not fail and try again, for under torch.compile a failure is final.
            sizes = shape or (options.get("size"),)
            if isinstance(sizes[0], torch.dtype | None) or tensor.is_contiguous():
                return stock(tensor, *shape, **options)
            result = tensor.reshape(*sizes)
            return result if result._is_view() else self._noted(tensor, result)

        with patch.object(Tensor, "view", view):
            yield

    def _noted(self, source: Tensor, copy: Tensor) -> Tensor:
        if not (source.is_inference() or copy.is_inference()):  # those count no writes
            self._copies.append((source, source._version, copy, copy._version))
        return copy

    def check(self) -> None:
        copies, self._copies = self._copies, []
        for source, writes, copy, copys_writes in copies:
            if (source._version, copy._version) != (writes, copys_writes):
                raise Refusal(
                    "with run.channels_last, view() had to copy a tensor of shape "
                    f"{tuple(source.shape)}, and your code then changed one of the two in place.",
                    "reshape() where a copy will do, or run.channels_last=false",
                )
