"""A torch.export program that takes the sizes which its module takes, checked against that."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torch.export import Dim, ExportedProgram

from ...common.errors import Refusal
from ...common.storage.atomic_write import replacing
from .example_inputs import Call, Example, Sizes


@torch.no_grad()
def write_program(model: LightningModule, given: Any, path: Path) -> str:
    """Return a line on the sizes that it takes."""
    example, reason = Example(model, given), ""
    for sizes, others in example.attempts():
        try:
            with quiet():
                torch.export.save(traced(model, example, sizes, others), saved := io.BytesIO())
                loaded = torch.export.load(io.BytesIO(saved.getvalue())).module()
                example.verify(others, [], partial(_called, loaded), partial(_called, model))
                edges = example.edges(loaded, others)
        except Exception as error:  # tracing raises many kinds
            reason = first_lines(error)
            continue
        with replacing(path) as file:
            file.write(saved.getvalue())
        return example.describe(others, edges, reason)
    raise Refusal(f"forward() did not export to a program that matches it: {reason}")


def _called(module: torch.nn.Module, call: Call) -> Any:
    return module(*call[0], **call[1])


def traced(
    model: LightningModule, example: Example, sizes: Sizes, others: list[Sizes]
) -> ExportedProgram:
    call = example.call(3, sizes)  # 0 and 1 would be taken for constants
    shapes, free = torch.export.ShapesCollection(), example.free_dims(call, others)

    def set_free(tensor: Tensor) -> None:
        shapes[tensor] = {dim: Dim.AUTO if dim else Dim.DYNAMIC for dim in free[id(tensor)]}

    apply_to_collection(call, Tensor, set_free)
    return torch.export.export(model, *call, dynamic_shapes=shapes)


def first_lines(error: BaseException) -> str:
    return "\n".join(str(error).strip().splitlines()[:6])


@contextmanager
def quiet() -> Iterator[None]:
    """The exporters warn of all that might go wrong, and the check after them finds what did."""
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)
