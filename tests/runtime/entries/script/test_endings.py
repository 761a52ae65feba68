"""What a script is told when it can't run, and with which exit code."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from groundrod.runtime.common.config.config import load_config

from users_scripts import DDP, USUAL, results, train, write
from warm import checkpoint, command, linux, summary

pytestmark = linux
FIT = "pl.Trainer(max_epochs=1, logger=False{}).fit(Regressor(), *loaders())"
PLAIN = FIT.format("")


def script(*lines, **options):
    write("\ndef main():\n" + "".join(f"    {line}\n" for line in lines), **options)


@pytest.mark.parametrize(
    ("lines", "code", "message"),
    [
        (["pl.Trainer()"], 2, "train.py ended without calling fit()"),
        (["sys.exit(0)"], 2, "train.py ended without calling fit()"),
        (["sys.exit(3)"], 3, "train.py exited with status 3 before it called fit()"),
        (["sys.exit('no data')"], 1, "no data"),
        (["argparse.ArgumentParser().parse_args(['--x'])"], 2, "unrecognized arguments: --x"),
        (["{}['rows']"], 1, "train.py failed at train.py:"),
        ([FIT.format(", accelerator='gpu'")], 2, "trainer.accelerator=cpu -- train.py"),
        (["try: " + FIT.format(", strategy='dp'"), "except Exception: pass"], 2, "DataParallel"),
        ([FIT.format(", strategy='dpp'")], 2, "trainer.strategy (train.py:"),
        ([FIT.format(", gpus=1")], 1, "Lightning 1"),
    ],
)
def test_script_that_does_not_come_to_a_fit_leaves_no_run(lines, code, message):
    script(*lines)
    assert message in train(expect=code)
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("last", "code", "status"),
    [
        ("sys.exit(0)", 0, "finished"),
        ("os._exit(0)", 0, "finished"),
        ("sys.exit(4)", 4, "failed"),
        ("1 / 0", 1, "failed"),
    ],
)
def test_exit_code_after_the_fit_is_the_scripts(last, code, status):
    script(PLAIN, last)
    train(expect=code)
    assert summary("run")["status"] == status


def test_script_may_catch_an_error_of_one_fit_and_go_on():
    failing = "pl.Trainer(max_epochs=1).fit(Regressor(), [torch.ones(1, 1, 9)])"
    script(f"try: {failing}", "except RuntimeError: note(caught=True)", PLAIN)
    train()
    assert (results(), summary("run")["global_step"]) == ([{"caught": True}], 12)
    shutil.rmtree("run")
    script(f"try: {failing}", "except RuntimeError: pass")
    assert "in training_step" in train(expect=1)


def test_main_guard_is_needed_only_where_processes_are_spawned():
    script(PLAIN, guard="\nmain()\n")
    assert "no main guard" in train("trainer.strategy=ddp_spawn", "trainer.devices=2", expect=2)
    train()


@pytest.mark.preloaded
def test_seed_that_differs_between_ranks_or_launches_stops_the_run():
    script("torch.manual_seed(os.getpid())", PLAIN)
    assert "on rank 1. So each rank may split the data" in train(*DDP, expect=1)
    shutil.rmtree("run")
    train(fault="only 3", expect=1)
    assert "when the run began" in command("resume", "run", expect=2).output


def test_plan_runs_the_script_to_its_fit_and_judges_its_own_strategy():
    strategy = "pl.strategies.DDPStrategy(process_group_backend='nccl')"
    script(FIT.format(f", devices=2, strategy={strategy}"))
    elsewhere = ("plan", "--json", "--gpus", "2", "--os")
    output = command(*elsewhere, "linux", "--", "train.py").output
    plan = json.loads(output[output.index("{") :])
    assert (plan["backend"], plan["devices"]) == ("nccl", 2)
    refusal = command(*elsewhere, "windows", "--", "train.py", expect=2).output
    assert "Windows has no NCCL" in refusal
    assert "trainer.strategy=ddp -- train.py" in refusal
    assert not Path("steps").exists()
    fixed = ("trainer.strategy=ddp", "--", "train.py")
    assert '"backend": "gloo"' in command(*elsewhere, "windows", *fixed).output


def test_fork_after_the_gpu_was_used_is_refused_even_once_the_trainer_is_built():
    script(
        "trainer = pl.Trainer(strategy='ddp_fork', devices=2)",
        "torch.cuda.is_initialized = lambda: True",
        "trainer.fit(Regressor(), *loaders())",
    )
    assert "unsafe now that this process has used a GPU" in train(expect=2)


def test_what_needs_a_config_says_so_and_a_strangers_script_needs_trust():
    write(USUAL)
    assert "builds its own model" in train("model.lr=1", expect=2)
    assert "Did you mean train.py?" in train(script=["trian.py"], expect=2)
    assert "no module nowhere.train" in train(script=["-m", "nowhere.train"], expect=2)
    assert "tune needs a config" in command("tune", "--", "train.py", expect=2).output
    train(fault="only 3", expect=1)
    for name in ("export", "eval", "predict"):
        assert f"{name} needs a config" in command(name, "run", expect=2).output
    config = Path("run/config.yaml")
    config.write_text(config.read_text().replace("- train.py", "- theirs.py"))
    assert "would run theirs.py" in command("resume", "run", expect=2).output


def test_parameters_from_wandbs_agent_are_kept_for_a_resume(monkeypatch):
    Path("agent.yaml").write_text("wandb_version: 1\nlr: {value: 0.5}\nname: {value: '${x}'}\n")
    monkeypatch.setenv("WANDB_SWEEP_PARAM_PATH", "agent.yaml")
    script()
    stored = load_config(["--", "train.py"]).file_values()
    assert stored["script"]["wandb_config"] == {"lr": 0.5, "name": "${x}"}


def test_an_iterator_without_a_state_goes_on_into_the_next_epoch():
    endless = "__import__('itertools').cycle(loaders()[0])"
    script(f"pl.Trainer(max_epochs=1, limit_train_batches=3).fit(Regressor(), {endless})")
    train()
    command("resume", "run", "trainer.max_epochs=2")
    train("run.dir=whole", "trainer.max_epochs=2")
    weights = (checkpoint(it)["state_dict"] for it in ("run", "whole"))
    torch.testing.assert_close(*weights, rtol=0, atol=0)
