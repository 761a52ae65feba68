"""An ONNX file that takes the sizes which its module takes, checked in onnxruntime against that."""

import inspect
import re
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.jit import TracerWarning

from ...common.errors import Refusal
from .example_inputs import Call, Example, Sizes
from .export import first_lines, quiet, traced

_LARGEST = 1_900_000_000  # protobuf ends at 2 GB, so larger weights get a file of their own


def require_onnx() -> None:
    if missing := [name for name in ("onnx", "onnxscript", "onnxruntime") if not find_spec(name)]:
        raise Refusal(
            f"the export to ONNX needs {', '.join(missing)}.",
            f"make export FORMAT=onnx, which installs them, or pip install {' '.join(missing)}",
        )


@torch.no_grad()
def write_onnx(model: LightningModule, given: Any, path: Path) -> str:
    """Return a line on the sizes that it takes."""
    example, reasons = Example(model, given), [""]
    # torch.export can't keep the batch of a recurrent layer free. The older tracer can.
    for (sizes, others), dynamo in product(example.attempts(), (True, False)):
        flat = _Flat(model, call := example.call(3, sizes)).eval()  # 0 and 1 would be constants
        free, checks = example.free_dims(call, others), [*example.checks(others)]
        with tempfile.TemporaryDirectory(prefix=".export-", dir=path.parent) as scratch:
            try:
                with quiet():
                    edges = []  # ONNX has no guards, so it would go on there with the wrong branch
                    if others and dynamo:
                        edges = example.edges(
                            traced(model, example, sizes, others).module(), others
                        )
                    elif others:
                        warnings.filterwarnings("error", "", TracerWarning, r"(?!torch\.)")
                    _export(flat, flat.inputs(call), free, checks, Path(scratch, path.name), dynamo)
                edges = _verify(flat, example, others, edges, Path(scratch, path.name))
            except Exception as error:  # tracing raises many kinds
                reasons += [first_lines(error.__cause__ or error)] * dynamo
                continue
            for file in Path(scratch).iterdir():
                file.replace(path.with_name(file.name))
            return example.describe(others, edges, reasons[min(len(reasons) - 1, 1)])
    raise Refusal(f"forward() did not export to an ONNX model that matches it: {reasons[-1]}")


class _Flat(nn.Module):
    """Takes and gives tensors one by one, whatever containers the module has them in."""

    def __init__(self, model: LightningModule, call: Call) -> None:
        super().__init__()
        self.model, self._signature = model, inspect.signature(model.forward)
        self._bound = self._signature.bind(*call[0], **call[1])

    def inputs(self, call: Call) -> dict[str, Tensor]:
        return dict(_tensors("", self._signature.bind(*call[0], **call[1]).arguments))

    def outputs(self, *tensors: Tensor) -> dict[str, Tensor]:
        given = iter(tensors)
        values = apply_to_collection(dict(self._bound.arguments), Tensor, lambda _: next(given))
        bound = inspect.BoundArguments(self._signature, values)
        result = self.model(*bound.args, **bound.kwargs)
        return dict(_tensors("" if isinstance(result, Mapping) else "output", result))

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.outputs(*tensors).values())


def _tensors(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors(f"{name}_{key}" if name else str(key), item)


def _export(
    flat: _Flat,
    inputs: dict[str, Tensor],
    free: dict[int, list[int]],
    checks: list[Call],
    path: Path,
    dynamo: bool,
) -> None:
    tensors = tuple(inputs.values())
    outputs = {f"{n}_out" if n in inputs else n: it for n, it in flat.outputs(*tensors).items()}
    axes = {name: _named(name, free[id(tensor)]) for name, tensor in inputs.items()}
    options: dict[str, Any] = {"input_names": [*inputs], "output_names": [*outputs]}
    if dynamo:
        size = sum(tensor.nbytes for tensor in (*flat.parameters(), *flat.buffers()))
        options |= {"dynamic_shapes": (tuple(axes.values()),), "external_data": size > _LARGEST}
    else:
        seen = zip(*(flat(*flat.inputs(it).values()) for it in checks), strict=True)
        for name, results in zip(outputs, seen, strict=True):
            sizes = enumerate(zip(*(it.shape for it in results), strict=True))
            axes[name] = _named(name, [dim for dim, each in sizes if len({*each}) > 1])
        options["dynamic_axes"] = axes
    torch.onnx.export(flat, tensors, path, dynamo=dynamo, verbose=False, **options)


def _named(name: str, dims: list[int]) -> dict[int, str]:
    word = re.sub(r"\W", "_", name)
    return {dim: f"{word}_size_{dim}" if dim else "batch" for dim in dims}


def _verify(
    flat: _Flat, example: Example, others: list[Sizes], edges: list[Sizes], path: Path
) -> list[Sizes]:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    onnxruntime.set_default_logger_severity(4)  # its errors are raised too
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def run(call: Call) -> tuple[Tensor, ...]:
        feed = {it.name: flat.inputs(call)[it.name].numpy() for it in session.get_inputs()}
        return tuple(map(torch.as_tensor, session.run(None, feed)))

    return example.verify(others, edges, run, lambda call: flat(*flat.inputs(call).values()))
