"""A step makes the host wait for the GPU no more often than under stock Lightning."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from warm import command


@pytest.mark.parametrize(
    ("ranks", "norm", "precision"),
    [(1, True, "32-true"), (2, False, "32-true"), (2, True, "32-true"), (2, True, "16-mixed")],
)
def test_the_host_waits_no_more_than_under_stock(nccl, ranks, norm, precision):
    trainer = {"accelerator": "cuda", "devices": ranks, "max_epochs": 2, "precision": precision}
    trainer["strategy"] = "ddp" if ranks > 1 else "auto"
    stock = [sys.executable, "-m", "host_waits", json.dumps([norm, trainer])]
    subprocess.run(stock, check=True, timeout=200)
    config = {"model": {"_target_": "two_gpus.host_waits.Model", "norm": norm}, "trainer": trainer}
    config["callbacks"] = {"count": {"_target_": "host_waits.Count"}}
    Path("waits.yaml").write_text(json.dumps(config))
    command("train", "waits.yaml", "run.dir=ours", deadline=200)
    theirs, ours = (json.loads(Path(it, "waits.json").read_text()) for it in (".", "ours"))
    print(f"stock {sum(theirs.values())}: {theirs}\nours {sum(ours.values())}: {ours}")
    assert 0 < sum(ours.values()) <= sum(theirs.values())
