import os
from pathlib import Path

import pytest

from groundrod.runtime.common.planning.gpu_driver import ask_nvidia_smi

HERE = Path(__file__).parent


def put_on_the_path(*folders):
    paths = [*map(str, folders), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


@pytest.fixture(autouse=True)
def one_gpu(isolated, monkeypatch):
    if not ask_nvidia_smi("uuid"):
        pytest.exit("make test-cuda needs an NVIDIA GPU, and nvidia-smi shows none.", 2)
    put_on_the_path(
        HERE, HERE.parent, *(HERE.parent / it for it in ("check", "nccl", "runtime", "same"))
    )
    monkeypatch.syspath_prepend(HERE)
    os.environ.update(CUDA_VISIBLE_DEVICES="0", OMP_NUM_THREADS="1")


@pytest.fixture
def nccl(one_gpu):
    """Ranks that share the GPU use the real NCCL, over its sockets."""
    put_on_the_path(HERE / "own_host")
