import os

import pytest


@pytest.fixture(autouse=True)
def isolated(tmp_path, tmp_path_factory, monkeypatch):
    """Each test has its own working folder and environment, and no way to reach W&B."""
    before = dict(os.environ)
    home = tmp_path_factory.getbasetemp() / "wandb-home"
    for name in before:
        if name.startswith("WANDB_"):
            del os.environ[name]
    os.environ.update(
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
