"""Files in, CSV out."""

import csv
import os
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor
from torch.utils.data import default_collate

from ..errors import Refusal
from ..storage.csv_cells import to_cell
from ..training.class_scores import probabilities

_BATCH = 32
_LITTER = ("thumbs.db", "desktop.ini", "__macosx")


def input_files(names: Sequence[str], suffixes: Collection[str] | None) -> list[Path]:
    """List the files to predict. In a folder, hidden ones and other kinds are passed over."""

    def inside(folder: Path) -> Iterator[Path]:
        for path in sorted(folder.iterdir()):
            if path.name.startswith(".") or path.name.lower() in _LITTER:
                continue
            if path.is_dir():
                yield from () if path.resolve() in folder.resolve().parents else inside(path)
            elif suffixes is None or path.suffix.lower() in suffixes:
                yield path

    files = []
    for path in (Path(name).expanduser() for name in names):
        if not os.path.exists(path):  # noqa: PTH110
            raise Refusal(f"there is no file or folder {path}.")
        if not (found := [*inside(path)] if path.is_dir() else [path]):
            raise Refusal(f"{path} holds no file that this task reads.")
        files += found
    return files


@torch.no_grad()
def write_predictions(
    model: LightningModule,
    read: Callable[[Path], Any],
    names: list[str] | None,
    files: list[Path],
    output: TextIO,
) -> int:
    """Predict the files that can be read. Name the others, and return their number."""
    writer = csv.writer(output, lineterminator="\n")
    written = 0
    for paths, samples in _batches(read, files):
        outputs = model(move_data_to_device(default_collate(samples), model.device))
        header, rows = _table(outputs, names)
        if not written:
            writer.writerow(["file", *header])
        writer.writerows([to_cell(str(path)), *row] for path, row in zip(paths, rows, strict=True))
        written += len(paths)
    return len(files) - written


def _batches(
    read: Callable[[Path], Any], files: list[Path]
) -> Iterator[tuple[list[Path], list[Any]]]:
    paths: list[Path] = []
    samples: list[Any] = []
    for path in files:
        try:
            sample = read(path)
        except Exception as error:  # the task's reader may raise anything
            problem = error if isinstance(error, Refusal) else f"can't read {path}: {error}"
            print(f"error: {problem}", file=sys.stderr)
            continue
        shapes = {getattr(each, "shape", object()) for each in [*samples[-1:], sample]}
        if len(paths) == _BATCH or len(shapes) > 1:
            yield paths, samples
            paths, samples = [], []
        paths.append(path)
        samples.append(sample)
    if paths:
        yield paths, samples


def _table(outputs: Any, names: list[str] | None) -> tuple[list[str], list[list[Any]]]:
    if not isinstance(outputs, Tensor):
        raise Refusal(
            f"predict needs forward() to return a tensor, not a {type(outputs).__name__}."
        )
    if names is None:
        rows = outputs.reshape(len(outputs), -1).tolist()
        return [f"output_{index}" for index in range(len(rows[0]))], rows
    if (chances := probabilities(outputs, len(names))) is None:
        shape = list(outputs.shape)
        raise Refusal(f"there are {len(names)} class_names, but forward() gave the shape {shape}.")
    best = zip(*(part.tolist() for part in chances.max(1)), strict=True)
    return ["class", "confidence"], [[to_cell(names[i]), f"{chance:.4f}"] for chance, i in best]
