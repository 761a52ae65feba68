import os

import pytest
import torch

# Tests fork, which is safe only until OpenMP has started its threads or CUDA has been asked for.
torch.set_num_threads(1)
os.environ.update(CUDA_VISIBLE_DEVICES="-1", PYTORCH_NVML_BASED_CUDA_CHECK="1")
pytest_plugins = ["forking", "pacing", "sharding"]  # only: template


@pytest.fixture(autouse=True)
def isolated(tmp_path, tmp_path_factory, monkeypatch):
    """Each test has its own working folder and environment, and no way to reach W&B."""
    before = dict(os.environ)
    home = tmp_path_factory.getbasetemp() / "wandb-home"
    for name in before:
        if name.startswith(("WANDB_", "SLURM_")):
            del os.environ[name]
    os.environ.update(
        XDG_CACHE_HOME=str(tmp_path / ".cache"),
        KF_RULE_CACHE_DIR=str(home.parent.parent / "secret-rules"),  # compiled once for all tests
        NETRC=str(home / "netrc"),
        WANDB_BASE_URL="http://127.0.0.1:9",
        WANDB_CACHE_DIR=str(home / "cache"),
        WANDB_CONFIG_DIR=str(home / "config"),
        WANDB_DATA_DIR=str(home / "data"),
        WANDB_ERROR_REPORTING="false",
        WANDB__DISABLE_META="true",
        WANDB__DISABLE_STATS="true",
    )
    monkeypatch.chdir(tmp_path)
    yield
    os.environ.clear()
    os.environ.update(before)
