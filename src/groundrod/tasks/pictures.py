"""Open an image file as people really have them."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from groundrod.runtime import Refusal

# Pillow reads the last two only with a plugin. They are listed so as to be named, not passed over.
SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".webp",
    ".ppm",
    ".pgm",
    ".avif",
    ".heic",
    ".heif",
)


def open_picture(path: Path, side: int) -> Image.Image:
    """Upright, in 8-bit RGB on white, and with its shorter side at most `side`."""
    try:
        with Image.open(path) as file:
            file.draft("RGB", (side, side))  # a large JPEG decodes much faster at a small size
            image = ImageOps.exif_transpose(file)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise Refusal(f"can't read the image {path}: {error}.") from None
    if image.mode.startswith(("I", "F")):  # convert() would clip these to white
        values = np.asarray(image, dtype=np.float32)
        full = next((top for top in (1, 255, 4095, 65535) if values.max() <= top), values.max())
        image = Image.fromarray((values * (255 / full)).clip(0, 255).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    if (scale := side / min(image.size)) < 1:
        image = image.resize((round(image.width * scale), round(image.height * scale)))
    return image
