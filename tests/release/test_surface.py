"""The commands, keys and Python names of each release. Add to this file, and remove nothing."""

import dataclasses
import inspect
import json
import os
import runpy
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path
from unittest.mock import patch

import pytest
import yaml
from hatchling.metadata.core import ProjectMetadata
from hatchling.plugin.manager import PluginManager
from lightning.pytorch import Callback
from lightning.pytorch.strategies import Strategy

import groundrod
from groundrod.runtime import HogwildStrategy, Refusal, Safeguards, loader, read_table
from groundrod.runtime.version import VERSION

from harness import train
from warm import command, linux, summary

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
CONFIG = HERE / "format1/pinned.yaml"
main = EntryPoint("groundrod", "groundrod.cli:main", "console_scripts").load()

FLAGS = {
    "train": [],
    "plan": ["--os", "--gpus", "--cpus", "--json", "--show-config"],
    "doctor": ["--json"],
    "resume": ["--from", "--trust"],
    "eval": ["--trust"],
    "predict": ["--output", "--batch-size", "--trust"],
    "export": ["--format", "--trust"],
    "sweep": ["--count", "--jobs"],
    "runs": ["--sort", "--mode", "--json"],
    "new": ["--kind"],
    "check": ["--json", "--deadline"],
    "tune": ["--output"],
    "compare": ["--output"],
    "repeat": ["--over", "--jobs"],
    "prune": ["--yes"],
    "lock": [],
    "update": ["--force"],
}
CHOICES = {
    "plan --os": ["linux", "macos", "windows"],
    "export --format": ["pt2", "onnx"],
    "runs --mode": ["min", "max"],
    "new --kind": ["plain", "table", "text"],
}
# Each key's default, then other values that it takes.
KEYS = {
    "trainer.accelerator": ["auto", "cpu"],
    "trainer.strategy": ["auto", "single", "ddp", "ddp_spawn", "ddp_fork", "hogwild"],
    "trainer.devices": ["auto", 2],
    "trainer.max_epochs": [3, 1],
    "hogwild.replicas": ["auto", True, False],
    "hogwild.optimizer_state": ["auto", "shared", "private"],
    "hogwild.start_method": ["auto", "spawn", "fork"],
    "run.dir": [None, "somewhere"],
    "run.seed": [0, -5],
    "run.monitor": [None, "val/loss"],
    "run.mode": ["min", "max"],
    "run.threads": ["auto", 2],
    "run.cpus": ["auto", 1],
    "run.tensorboard": [False, True],
    "run.compile": [False, True, "default", "reduce-overhead", "max-autotune"],
    "run.resume": ["never", "auto"],
    "run.init_from": [None, "runs/old"],
    "run.checkpoint_every": [300, 0.5, None],
    "run.stall_timeout": [600, 0.5, None],
    "wandb.mode": ["auto", "online", "offline", "disabled", "dryrun"],
    "wandb.project": ["groundrod", "other", None],
    "wandb.entity": [None, "team"],
    "wandb.name": [None, "first"],
    "wandb.group": [None, "group"],
    "wandb.tags": [[], ["a", "b"], "a,b"],
    "wandb.log_model": [False, True],
    "run.workers": ["keep", "auto", 0, 2],
    "run.channels_last": [False, True],
    "run.fused_optimizer": [False, True],
    "run.matmul_precision": [None, "highest", "high", "medium"],
    "run.checks": ["stop", "warn", "off"],
}
PLAN = """strategy accelerator devices num_nodes gpu_ids start_method backend threads num_workers
    worker_start_method pin_memory persistent_workers shared_memory_device replica_device
    environment reasons warnings memory_format sets_workers repairs safeguards"""


@pytest.mark.parametrize("name", FLAGS)
def test_command_and_its_flags(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([name, "--help"])
    assert set(FLAGS[name]) <= set(capsys.readouterr().out.split())


@pytest.mark.parametrize("words", CHOICES)
def test_flag_takes_its_choices(words):
    for choice, code in (dict.fromkeys(CHOICES[words], "0") | {"other": "2"}).items():
        with pytest.raises(SystemExit, match=code):
            main([*words.split(), choice, "--help"])


def test_installed_script_reads_its_own_arguments(monkeypatch, capsys):
    words = ["plan", str(CONFIG), "--os=windows", "--gpus=0", "--cpus=4", "--json"]
    monkeypatch.setattr(sys, "argv", ["groundrod", *words, "--trainer.devices=2"])
    assert main() == 0
    plan = json.loads(capsys.readouterr().out)
    assert set(PLAN.split()) <= plan.keys()
    assert (plan["strategy"], plan["backend"]) == ("ddp", "gloo")


@pytest.mark.parametrize("key", KEYS)
def test_config_key_takes_its_values(key):
    for value in KEYS[key]:
        assert main(["plan", str(CONFIG), "--os=linux", f"{key}={json.dumps(value)}"]) == 0
    assert main(["plan", str(CONFIG), f"{key}x=1"]) == 2


@pytest.mark.preloaded
def test_defaults_and_the_files_of_a_run():
    Path("bare.yaml").write_text(
        "model: {_target_: pinned_task.Model}\ndata: {_target_: pinned_task.Data}\n"
    )
    shutil.copy(HERE / "pinned_task.py", ".")
    run = train("bare.yaml")
    stored = yaml.safe_load((run.folder / "config.yaml").read_text())
    for key, (default, *_) in KEYS.items():
        section, name = key.split(".")
        assert stored[section][name] == default, key
    files = "config.yaml plan.json train.log metrics.csv summary.json report.html wandb"
    for name in (*files.split(), "checkpoints/last.ckpt", "checkpoints/previous.ckpt"):
        assert (run.folder / name).exists()
    written = summary(run.folder)
    assert summary(HERE / "format1/runs/finished").keys() <= written.keys()
    assert (written["data"], written["class_names"]) == ({"points": 192}, ["below", "above"])


@linux
@pytest.mark.preloaded
def test_exit_codes():
    command("train", CONFIG, "run.sede=1", expect=2)
    os.environ["STOP_AT"] = "3"
    command("train", CONFIG, "run.dir=run", expect=143)
    os.environ.update(STOP_AT="", REFUSE_AT="60")
    output = command("resume", "run", expect=1).output
    assert "error: the task gave up.\n  try: another task\n" in output
    del os.environ["REFUSE_AT"]
    command("resume", "run", "--from", "previous.ckpt", expect=0)
    command("predict", "run", CONFIG, expect=2)
    assert main([]) == 2


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (
            "train CONFIG=c STRATEGY=s DEVICES=2 ACCELERATOR=a ARGS=k=v",
            '-m groundrod train "c" "trainer.strategy=s" "trainer.devices=2" '
            '"trainer.accelerator=a" k=v',
        ),
        ("plan CONFIG=c ARGS=--json", '-m groundrod plan "c" --json'),
        ("resume RUN=r DEVICES=2", '-m groundrod resume "r" "trainer.devices=2"'),
        ("eval RUN=r", '-m groundrod eval "r"'),
        ("export RUN=r", '-m groundrod export "r"'),
        ("predict INPUT=i", '-m groundrod predict "latest" "i"'),
        ("sweep FILE=f ARGS=--count=2", '-m groundrod sweep "f" --count=2'),
        ("new NAME=n", '-m groundrod new "n"'),
        ("new NAME=n KIND=text", '-m groundrod new "n" "--kind=text"'),
        ("predict OUTPUT=o", '-m groundrod predict "latest" "--output=o"'),
        ("export FORMAT=onnx", '-m groundrod export "--format=onnx"'),
        ("doctor", "-m groundrod doctor"),
        ("runs PYTHON=mine", '"mine" -m groundrod runs'),
        ("test ARGS=-x", "-m pytest -x"),
        ("lint", "-m ruff check"),
        ("install EXTRA=atari SYSTEM_PYTHON=mine", "mine scripts/install.py atari"),
        ("install", "scripts/install.py dev"),
        ("check CONFIG=c ARGS=--deadline=600", '-m groundrod check "c" --deadline=600'),
        (
            "tune CONFIG=c STRATEGY=s DEVICES=2 OUTPUT=o",
            '-m groundrod tune "c" "trainer.strategy=s" "trainer.devices=2" "--output=o"',
        ),
        ("repeat CONFIG=c ARGS=run.seed=0,1", '-m groundrod repeat "c" run.seed=0,1'),
        ("runs ARGS=--json", "-m groundrod runs --json"),
        ("compare RUN=r OUTPUT=o", '-m groundrod compare "r" "--output=o"'),
        ("prune RUN=r ARGS=--yes", '-m groundrod prune "r" --yes'),
        ("lock", "-m groundrod lock"),
        ("update SOURCE=s ARGS=--force", '-m groundrod update "s" --force'),
        ("train ARGS=k=${v}", r'-m groundrod train "--words=k=\${v}"'),
        ("export FORMAT=onnx", "scripts/install.py onnx"),
        ("sweep FILE=f", "scripts/install.py search"),
        ("train CONFIG=a3c_pong", "scripts/install.py atari"),
        ("train CONFIG=a3c_continuous", "scripts/install.py mujoco"),
        ("faults", "tests/runtime/faults.py"),
        ("test-cluster", "tests/cluster"),
        ("test-cuda", "tests/cuda"),
    ],
)
def test_make_variables(words, expected):
    line = ["make", "--dry-run", "--always-make", *words.split()]
    printed = subprocess.check_output(line, cwd=ROOT, env={"PATH": os.environ["PATH"]}, text=True)
    assert expected in " ".join(printed.split())


@pytest.mark.parametrize(("variables", "uses_uv"), [({}, True), ({"USE_UV": "0"}, False)])
def test_install_uses_uv_unless_told_not_to(variables, uses_uv):
    shutil.copytree(ROOT / "scripts", "scripts")
    Path(".venv").mkdir()
    Path("requirements.lock").touch()
    os.environ.pop("USE_UV", None)
    os.environ.update(variables)
    with patch("shutil.which", return_value="uv"), patch("subprocess.run") as run:
        run.return_value.returncode = 0
        runpy.run_path("scripts/install.py")["install"]("timm")
    installing = run.call_args.args[0]
    assert (installing[0] == "uv") == uses_uv
    assert {".[timm]", "requirements.lock"} <= set(installing)


def test_extras_and_files_of_a_project():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = {"dev", "atari", "mujoco", "onnx", "search", "timm"}
    assert extras <= project["optional-dependencies"].keys()
    assert project["scripts"]["groundrod"] == "groundrod.cli:main"
    for name in ("scripts/train.sbatch", "configs/base.yaml", "sweeps/mnist.yaml"):
        assert (ROOT / name).is_file()


def test_the_package_and_the_runtime_have_one_version():
    # An installed copy's own metadata is as old as its installation, so it is built anew.
    assert ProjectMetadata(str(ROOT), PluginManager()).version == VERSION


def parameters(function):
    """The signature without its annotations."""
    found = inspect.signature(function).parameters.values()
    return [(str(each.replace(annotation=each.empty)), each.kind.name) for each in found]


@pytest.mark.parametrize(
    ("public", "positional", "by_keyword"),
    [
        (groundrod.run, "config=None settings=None", ""),
        (groundrod.Result, "folder metrics checkpoint", ""),
        (groundrod.load, "run=None settings=None", "trust=False"),
        (groundrod.Loaded, "model data config", ""),
        (read_table, "path columns encoding=None", ""),
        (Refusal, "problem fix=None", ""),
        (HogwildStrategy, "replica_device=None optimizer_state='auto' start_method='spawn'", ""),
        (
            loader,
            "dataset batch_size=1",
            "shuffle=False num_workers='auto' drop_last=False collate_fn=None "
            "worker_init_fn=None **options",
        ),
        (loader, "dataset batch_size=1", "shard=False"),
        (Safeguards, "checks='stop'", ""),
    ],
)
def test_signature(public, positional, by_keyword):
    found = parameters(public)
    first = [(each, "POSITIONAL_OR_KEYWORD") for each in positional.split()]
    assert found[: len(first)] == first
    assert set(by_keyword.split()) <= {text for text, _ in found}


def test_public_classes():
    refusal = Refusal("It is wrong.", "another")
    assert (refusal.problem, refusal.fix) == ("It is wrong.", "another")
    assert str(refusal) == "It is wrong.\n  try: another"
    assert isinstance(HogwildStrategy(), Strategy)
    assert [batch.tolist() for batch in loader(range(5), 2, drop_last=True)] == [[0, 1], [2, 3]]
    assert dataclasses.is_dataclass(groundrod.Result)


def test_public_names_of_the_second_release():
    assert isinstance(Safeguards(checks="warn"), Callback)
    Path("rows.csv").write_text("A title\na;b\n 1 ;x\n;\n2;\n")
    (rows,) = read_table(Path("rows.csv"), ["b"])
    assert rows.to_dict("index") == {1: {"a": "1", "b": "x"}, 2: {"a": "2", "b": ""}}
    trained = groundrod.load(HERE / "a7ccc82/runs/finished", {"model.lr": 0.5})
    assert isinstance(trained, groundrod.Loaded)
    assert (trained.model.training, trained.model.hparams.lr) == (False, 0.5)
    assert (trained.data.in_memory, trained.config.trainer.max_epochs) == (True, 2)


@pytest.mark.preloaded
def test_run_returns_a_result_or_raises():
    settings = {"run.dir": Path("here"), "wandb.mode": "disabled"}
    result = groundrod.run(CONFIG, settings)
    assert result.folder == Path("here").absolute()
    assert result.checkpoint == result.folder / "checkpoints/best.ckpt"
    assert result.metrics == summary("here")["metrics"]
    with pytest.raises(groundrod.runtime.Refusal, match="already holds a run"):
        groundrod.run(CONFIG, settings)
    os.environ["REFUSE_AT"] = "3"
    with pytest.raises(RuntimeError, match="the task gave up"):
        groundrod.run(CONFIG, {"wandb.mode": "disabled"})
