"""Keep such things as a Hugging Face tokenizer in a checkpoint, as plain data."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor


def packed(*parts: Any) -> dict[str, Tensor]:
    """Return the files that their `save_pretrained` writes, by their names."""
    with tempfile.TemporaryDirectory() as folder:
        for part in parts:
            part.save_pretrained(folder)
        files = (it for it in sorted(Path(folder).iterdir()) if it.is_file() and it.stat().st_size)
        return {
            it.name: torch.frombuffer(bytearray(it.read_bytes()), dtype=torch.uint8) for it in files
        }


@contextmanager
def unpacked(files: Mapping[str, Tensor]) -> Iterator[str]:
    """Yield a folder that has those files, for `from_pretrained`."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for name, content in files.items():
            Path(folder, Path(name).name).write_bytes(content.cpu().numpy().tobytes())
        yield folder
