"""Compare the simulated accelerator's verdicts with a real GPU's."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import corpus
from harness import start

# A second GPU is needed to show that one.
ON_A_GPU = [it for it, (kind, _) in corpus.MISTAKES.items() if kind == "gpu" and "First" not in it]


def test_cuda_takes_and_refuses_what_the_simulation_does():
    program = "import device_cases, sys; sys.exit(device_cases.wrong_verdicts() or 0)"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("target", [*ON_A_GPU, *corpus.LOOK_ALIKES])
def test_a_real_gpu_gives_the_same_verdict(target):
    if "Bert" in target or "Gpt" in target:
        pytest.importorskip("transformers")
    Path("task.yaml").write_text(f"model: {{_target_: {target}}}\n")
    rehearsals = json.loads(start("check", "task.yaml", "--json").communicate()[0])["rehearsals"]
    (status,) = (it["status"] for it in rehearsals if it["name"] == "on this machine's GPU")
    assert status == ("found" if target in ON_A_GPU else "passed")
