"""Turn what W&B's and TensorBoard's methods are given into entries of the report."""

import io
import mimetypes
import wave
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, get_args

import numpy as np
import torch
from PIL import Image

from ...common.storage.media import Entry, Item, Kind
from ..compat.wandb_media import file_and_caption

_MOST_ITEMS, _MOST_ROWS, _MOST_COLUMNS, _MOST_LETTERS = 16, 50, 30, 10_000
_MOST_PIXELS, _MOST_BYTES = 768, 2**21  # of an image's side, and of an entry
_MOST_LOSSLESS_BYTES = 2**17


def of_wandb(name: str, value: Any, step: int) -> Entry | None:
    if hasattr(value, "columns") and hasattr(value, "data"):
        rows = _affordable(value.data[:_MOST_ROWS], lambda row: [*map(_cell, row[:_MOST_COLUMNS])])
        columns, more = [*map(str, value.columns[:_MOST_COLUMNS])], len(value.data) - len(rows)
        return Entry(name=name, step=step, columns=columns, rows=rows, left_out=more)
    values = value if isinstance(value, list | tuple) else [value]
    items = [it for each in _affordable(values[:_MOST_ITEMS], _items) for it in each]
    return (
        Entry(name=name, step=step, items=items, left_out=len(values) - len(items))
        if items
        else None
    )


def _affordable(values: Sequence[Any], convert: Callable[[Any], list[Item]]) -> list[list[Item]]:
    kept, size = [], 0
    for value in values:
        if size < _MOST_BYTES:
            kept.append(convert(value))
            size += sum(len(it.content) for it in kept[-1])
    return kept


def _cell(value: Any) -> Item:
    return next(iter(_items(value)), None) or _text(value)


def _items(value: Any) -> list[Item]:
    if isinstance(value, str):
        return [_text(value)]
    if hasattr(value, "savefig"):
        value.savefig(file := io.BytesIO(), format="png")
        return [_image(Image.open(file))]
    path, caption = file_and_caption(value)
    return [_file(path, _text(caption).text)] if path else []


def _file(path: Path, caption: str) -> Item:
    kind: Any = (mimetypes.guess_type(path.name)[0] or "").replace("/x-", "/")
    is_small = path.stat().st_size <= _MOST_BYTES
    if kind.startswith("image") and not (kind == "image/gif" and is_small):
        with Image.open(path) as image:
            return _image(image, caption)
    if kind == "audio/wav" and not is_small:
        with path.open("rb") as file:  # players take the start of such a file
            return Item(text=f"{caption} (its start)", kind=kind, content=file.read(_MOST_BYTES))
    if kind in get_args(Kind) and is_small:
        return Item(text=caption, kind=kind, content=path.read_bytes())
    if kind.startswith("text"):
        return _text(path.read_text(encoding="utf-8", errors="replace"))
    return Item(text=f"{caption} (a {path.suffix} file, which this page does not show)".strip())


def _text(value: object) -> Item:
    text = str(value).encode(errors="backslashreplace").decode()
    return Item(text=text if len(text) <= _MOST_LETTERS else f"{text[:_MOST_LETTERS]} ...")


def _image(image: Image.Image, caption: str = "") -> Item:
    image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    image.thumbnail((_MOST_PIXELS, _MOST_PIXELS))
    image.save(file := io.BytesIO(), "PNG", compress_level=3)
    if file.tell() <= _MOST_LOSSLESS_BYTES:
        return Item(text=caption, kind="image/png", content=file.getvalue())
    image.convert("RGB").save(file := io.BytesIO(), "JPEG", quality=88)
    return Item(text=caption, kind="image/jpeg", content=file.getvalue())


# These take the arguments of TensorBoard's methods, and return a name, a step and the items.
Added = tuple[str, int | None, list[Item]]


def add_image(
    tag: str,
    img_tensor: Any,
    global_step: Any = None,
    walltime: Any = None,
    dataformats: str = "CHW",
) -> Added:
    from tensorboardX.summary import image

    png = (
        image(tag, _array(img_tensor), dataformats=dataformats).value[0].image.encoded_image_string
    )
    return tag, global_step, [_image(Image.open(io.BytesIO(png)))]


def add_images(
    tag: str,
    img_tensor: Any,
    global_step: Any = None,
    walltime: Any = None,
    dataformats: str = "NCHW",
) -> Added:
    if isinstance(img_tensor, list):
        img_tensor, dataformats = np.stack([*map(_array, img_tensor)]), f"N{dataformats[-3:]}"
    return add_image(tag, img_tensor, global_step, walltime, dataformats)


def add_figure(tag: str, figure: Any, global_step: Any = None, *_: Any, **__: Any) -> Added:
    figures = figure if isinstance(figure, list) else [figure]
    return tag, global_step, [it for each in figures[:_MOST_ITEMS] for it in _items(each)]


def add_text(tag: str, text_string: str, global_step: Any = None, walltime: Any = None) -> Added:
    return tag, global_step, [_text(text_string)]


def add_audio(
    tag: str,
    snd_tensor: Any,
    global_step: Any = None,
    sample_rate: int = 44100,
    walltime: Any = None,
) -> Added:
    samples = np.atleast_1d(_array(snd_tensor).squeeze())
    samples = samples.reshape(len(samples), -1)
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((samples.shape[1], 2, int(sample_rate), 0, "NONE", ""))
        kept = samples[: _MOST_BYTES // 2 // samples.shape[1]]
        sound.writeframes((kept.clip(-1, 1) * 32767).astype("<i2").tobytes())
    return tag, global_step, [Item(kind="audio/wav", content=file.getvalue())]


def _array(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return (value.float() if value.is_floating_point() else value).numpy(force=True)
    return np.asarray(value)


OF_THE_BOARD: tuple[Callable[..., Added], ...] = (
    add_image,
    add_images,
    add_figure,
    add_text,
    add_audio,
)
