"""Make a picture of a digit look like MNIST's: light on dark, 20 pixels tall, centred in 28."""

from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import interpolate, max_pool2d, pad
from torchvision.transforms.v2.functional import pil_to_tensor

from groundrod.runtime import Refusal

from ..pictures import open_picture


def read_digit(path: Path) -> Tensor:
    grey: Tensor = pil_to_tensor(open_picture(path, side=400).convert("L"))[0].float()
    if grey.shape == (28, 28) and grey.median() in (0, 255):  # MNIST's own, or its negative
        return (grey - grey.median()).abs()
    ink = grey - _paper(grey)
    ink = ink if ink.max() > -ink.min() else -ink
    if ink.max() < 8:
        raise Refusal(f"there is no digit in {path}: it is blank.")
    ink = ((ink / ink.max() - 0.25) / 0.5).clamp(0, 1)
    rows, columns = ink.nonzero().T
    ink = _thickened(ink[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1])

    size = [max(1, round(20 * length / max(ink.shape))) for length in ink.shape]
    ink = interpolate(ink[None, None], size, mode="bilinear", antialias=True)[0, 0]
    centre = [(ink.sum(1 - axis) * torch.arange(size[axis])).sum() / ink.sum() for axis in (0, 1)]
    top, left = (
        min(max(round(14 - float(c)), 0), 28 - n) for c, n in zip(centre, size, strict=True)
    )
    return pad(255 * ink / ink.max(), (left, 28 - size[1] - left, top, 28 - size[0] - top))


def _paper(grey: Tensor) -> Tensor:
    """The plane that fits the picture's border, which allows for uneven light."""
    y, x = torch.meshgrid(*(torch.linspace(0, 1, n) for n in grey.shape), indexing="ij")
    terms = torch.stack([y, x, torch.ones_like(x)], dim=-1)
    border = (y == 0) | (y == 1) | (x == 0) | (x == 1)
    plane: Tensor = terms @ torch.linalg.lstsq(terms[border], grey[border][:, None]).solution
    return plane[..., 0]


def _thickened(ink: Tensor) -> Tensor:
    """A pen's line is far thinner than MNIST's, which is about an eighth of the digit's height."""
    framed = pad(ink, (1, 1, 1, 1))
    outline = framed.diff(dim=0).abs().sum() + framed.diff(dim=1).abs().sum()
    reach = max(0, round(float(max(ink.shape) / 8 - 2.5 * ink.sum() / outline) / 2))
    return max_pool2d(pad(ink, (2 * reach,) * 4)[None], 2 * reach + 1, stride=1)[0]
