import os
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import save

from groundrod.runtime.adapter.compat.native_writes import hear_native_writes
from groundrod.runtime.adapter.compat.repeated_writes import RepeatedWrites
from groundrod.runtime.adapter.read_files import ReadFiles

pytestmark = [pytest.mark.in_fork, pytest.mark.filterwarnings("ignore")]


def with_h5py(name):
    with import_module("h5py").File(name, "w") as file:
        file["rows"] = [1]


WRITERS = {
    "torch.pt": lambda name: save(1, name),
    "torch.jit": lambda name: torch.jit.trace(torch.nn.ReLU(), torch.ones(1)).save(name),
    "numpy.npy": lambda name: np.save(name, [1]),
    "pandas.csv": lambda name: import_module("pandas").DataFrame([1]).to_csv(name),
    "pandas.parquet": lambda name: import_module("pandas").DataFrame({"a": [1]}).to_parquet(name),
    "pyarrow.parquet": lambda name: import_module("pyarrow.parquet").write_table(
        import_module("pyarrow").table({"a": [1]}), name
    ),
    "safetensors.torch": lambda name: import_module("safetensors.torch").save_file(
        {"a": torch.ones(1)}, filename=Path(name)
    ),
    "safetensors.numpy": lambda name: import_module("safetensors.numpy").save_file(
        {"a": np.ones(1)}, name
    ),
    "h5py.h5": with_h5py,
}


def case(name):
    library = name.partition(".")[0]
    missing = pytest.mark.skipif(not find_spec(library), reason=f"{library} is not installed")
    return pytest.param(name, marks=missing)


@pytest.mark.parametrize("name", [*map(case, WRITERS)])
def test_write_is_heard_and_a_further_rank_does_not_repeat_it(name):
    hear_native_writes()
    files = ReadFiles()
    WRITERS[name](name)
    assert Path(name).absolute() in files.written()
    written = Path(name).read_bytes()
    Path(name).write_text("rank 0's")
    (writes := RepeatedWrites(takes_over=False)).begin()
    WRITERS[name](name)
    assert Path(name).read_bytes()[:4] == written[:4]
    WRITERS[name](f"stray-{name}")
    writes.remove_strays()
    assert (os.listdir(), Path(name).read_text()) == ([name], "rank 0's")  # noqa: PTH208
