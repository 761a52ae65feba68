"""The link ladder and the doctor, with real children whose collectives are made to misbehave."""

import json
import os
import sys
from pathlib import Path

import pytest

from groundrod.runtime import Refusal
from groundrod.runtime.common.planning.facts import Facts
from groundrod.runtime.common.planning.request import Request
from groundrod.runtime.common.planning.rules import make_plan
from groundrod.runtime.entries.probes import gpu_link
from groundrod.runtime.entries.probes.gpu_link import with_working_link
from groundrod.runtime.entries.probes.probe_result import ProbeResult
from groundrod.runtime.tools.doctor import diagnose

from harness import finish, start

# The real probe, on the CPU over gloo, with the fault that its rung is given.
STAND_IN = """
import json, os, sys, time
from torch import distributed
from groundrod.runtime.entries.probes import probes

faults, _, backend, devices, *rest = sys.argv[1:]
fault = json.loads(faults).get("no p2p" if os.environ.get("NCCL_P2P_DISABLE") else backend)
reduce = distributed.all_reduce
if fault == "hang":
    distributed.all_reduce = lambda tensor: time.sleep(1000)
if fault == "slow start":
    start = distributed.init_process_group
    distributed.init_process_group = lambda *given, **more: (time.sleep(4), start(*given, **more))
if fault == "corrupt":
    distributed.all_reduce = lambda tensor: (reduce(tensor), tensor[5:6].zero_())
sys.exit(probes.main("link", "gloo", "cpu,cpu", *rest))
"""


def climb(faults, seconds=6):
    Path("stand_in.py").write_text(STAND_IN)
    plan = make_plan(Facts("linux", 8, gpus=2), Request())
    if sys.platform != "linux":
        del plan.environment["GLOO_SOCKET_IFNAME"]
    return with_working_link(
        plan, Request(), seconds, [sys.executable, "stand_in.py", json.dumps(faults)]
    )


@pytest.mark.thorough
def test_f5_hang_is_retried_without_peer_to_peer_and_remembered():
    plan = climb({"nccl": "hang"})
    assert (plan.backend, plan.environment["NCCL_P2P_DISABLE"]) == ("nccl", "1")
    assert all(word in plan.warnings[0] for word in ("hung", "ACS", "IOMMU"))
    assert climb({"nccl": "corrupt", "no p2p": "corrupt"}) == plan


@pytest.mark.thorough
def test_wrong_values_fall_back_to_gloo_and_another_driver_is_tried_anew(monkeypatch):
    plan = climb({"nccl": "corrupt", "no p2p": "corrupt"})
    assert plan.backend == "gloo"
    assert "wrong values" in plan.warnings[0]
    monkeypatch.setattr(
        "groundrod.runtime.entries.probes.gpu_link.ask_nvidia_smi", lambda fields: "999"
    )
    plan = climb({})
    assert (plan.backend, plan.warnings) == ("nccl", [])


@pytest.mark.thorough
def test_slow_start_is_no_broken_link():
    plan = climb({"nccl": "slow start"}, seconds=3)
    assert (plan.backend, plan.warnings) == ("nccl", [])


@pytest.mark.parametrize("status", ["no answer", "failed"])
def test_doubt_about_the_link_is_not_remembered(monkeypatch, status):
    results = [ProbeResult(status=each) for each in (status, "ok", "ok")]
    monkeypatch.setattr(gpu_link, "try_link", lambda *arguments: results.pop(0))
    first, second = climb({}), climb({})
    assert first.environment["NCCL_P2P_DISABLE"] == "1"
    assert first.warnings[0].endswith("The next run checks again.")
    assert (second.warnings, results) == ([], [])


@pytest.mark.thorough
def test_no_working_link_is_refused_with_a_command():
    with pytest.raises(Refusal, match="can't exchange tensors") as caught:
        climb(dict.fromkeys(["nccl", "no p2p", "gloo"], "corrupt"))
    assert "trainer.devices=1" in caught.value.fix


@pytest.mark.preloaded
def test_doctor_tries_everything_and_tells_no_secret():
    os.environ["WANDB_API_KEY"] = key = "0123456789" * 4
    output = finish(start("doctor", "--json")).output
    status = {check["name"]: check["status"] for check in json.loads(output)["checks"]}
    assert status["wandb"] == "failed"
    assert {status[name] for name in ("spawn", "shared memory", "loader workers", "two ranks")} == {
        "ok"
    }
    assert key not in output


def test_doctor_gives_a_fix_for_whatever_hangs():
    diagnosis = diagnose(1, [sys.executable, "-c", "import time; time.sleep(1000)"])
    assert not diagnosis.ok
    assert all(check.fix for check in diagnosis.checks if check.status != "skipped")
    assert "no answer" in diagnosis.describe()
