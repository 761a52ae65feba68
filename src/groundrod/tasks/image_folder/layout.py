"""Find the classes and their images."""

import hashlib
import unicodedata
from pathlib import Path

from PIL import Image

from groundrod.runtime import Refusal

from ..pictures import SUFFIXES

Classes = dict[str, list[Path]]
_SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_SPLITS |= dict.fromkeys(("val", "valid", "validation"), "val")


def find_splits(root: Path, val_fraction: float) -> dict[str, Classes]:
    """Always `train` and `val`; `test` only if there is such a folder."""
    if not root.is_dir():
        raise Refusal(f"there is no folder {root}.", "data.root=FOLDER, with a subfolder per class")
    folders = {_SPLITS.get(path.name.lower()): path for path in _visible(root) if path.is_dir()}
    splits = {name: _classes(path) for name, path in folders.items() if name}
    if not splits.get("train"):  # then a folder named train is a class, beside bus and tram
        splits = {"train": _classes(root)}
    splits = {name: classes for name, classes in splits.items() if classes}
    if len(train := splits.get("train", {})) < 2:
        raise Refusal(f"{root} needs two or more subfolders with images, one for each class.")
    for name, classes in splits.items():
        for unknown in classes.keys() - train.keys():
            raise Refusal(f"the class {unknown} is in {folders[name]}, but has no training images.")
    _check_headers([path for part in splits.values() for paths in part.values() for path in paths])
    if "val" not in splits:
        splits["val"] = {name: _take(paths, val_fraction) for name, paths in train.items()}
        if not any(splits["val"].values()):
            raise Refusal(f"{root} has one image for each class, which leaves none to validate.")
    return splits


def _visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX")))


def _images(folder: Path) -> list[Path]:
    found = []
    for path in _visible(folder):
        if path.is_dir():
            found += _images(path)
        elif path.suffix.lower() in SUFFIXES:
            found.append(path)
    return found


def _classes(folder: Path) -> Classes:
    # macOS stores an accent as a character of its own.
    names = {unicodedata.normalize("NFC", path.name): path for path in _visible(folder)}
    found = {name: _images(path) for name, path in sorted(names.items()) if path.is_dir()}
    return {name: paths for name, paths in found.items() if paths}


def _check_headers(paths: list[Path]) -> None:
    bad = []
    for path in paths:
        try:
            Image.open(path).close()
        except (OSError, Image.DecompressionBombError):
            bad.append(str(path))
    if bad:
        more = f" and {len(bad) - 10} more" if len(bad) > 10 else ""
        problem = f"can't read {len(bad)} image(s): {', '.join(bad[:10])}{more}."
        raise Refusal(problem, "moving them away, or saving them as JPEG or PNG")


def _take(paths: list[Path], fraction: float) -> list[Path]:
    """Removes and returns a part, chosen by file name alone. One image always stays."""
    paths.sort(key=lambda path: hashlib.sha256(path.name.encode(errors="replace")).digest())
    count = min(max(1, round(len(paths) * fraction)), len(paths) - 1)
    return [paths.pop() for _ in range(count)]
