"""`repeat`, `sweep`, `runs` and `compare` for a user's own script."""

import csv
import json
import shlex
from pathlib import Path

import pytest
import yaml
from wandb.sdk.launch.sweeps.utils import create_sweep_command_args

from groundrod.runtime import Refusal
from groundrod.runtime.supervisor.reports.run_view import settings_of
from groundrod.runtime.tools.sweeps.repeat import Repeat
from groundrod.runtime.tools.sweeps.search_space import SearchSpace
from groundrod.runtime.tools.sweeps.sweep import Sweep

from scripted import scripted_config
from users_scripts import results, write
from warm import command, contents, linux, summary

PYTHON = ["${env}", "${interpreter}"]
OURS = [*PYTHON, "-m", "groundrod", "train"]
RATES = {"lr": {"values": [0.05, 0.0001]}}
# It has fixed outputs, lists their folders before it trains, and reads one of them.
SCRIPT = """
def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float, default=0.05)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", default="result.json")
    parser.add_argument("--save", default="model.pt")
    parser.add_argument("--token")
    parser.add_argument("--config")
    parser.add_argument("--database")
    arguments = parser.parse_args()
    lr = arguments.lr
    # before
    pl.seed_everything(arguments.seed)
    earlier = Path(arguments.out).read_text() if Path(arguments.out).exists() else ""
    os.makedirs("ckpts", exist_ok=True)
    os.listdir("ckpts")
    best = ModelCheckpoint("ckpts", "best", monitor="val_loss")
    trainer = pl.Trainer(max_epochs=2, callbacks=[best], logger=CSVLogger("."))
    print(trainer.logger.log_dir)
    trainer.fit(model := Regressor(lr, str(lr)), *loaders())
    note(lr=Regressor.load_from_checkpoint(best.best_model_path).hparams.lr, seed=arguments.seed)
    torch.save(model.state_dict(), arguments.save)
    Path(arguments.out).write_text(earlier + str(lr))
    import sqlite3
    sqlite3.connect("a.db").execute(f"create table t{time.time_ns()} (a)")
"""


def sweep_file(parameters=RATES, **keys):
    spec = {"method": "grid", "parameters": parameters} | keys
    Path("sweep.yaml").write_text(yaml.safe_dump(spec, sort_keys=False))
    return Path("sweep.yaml")


def sweep(*words, **options):
    return command("sweep", "sweep.yaml", *words, deadline=300, **options).output


def first_trial(parameters=RATES, **keys):
    return Sweep(sweep_file(parameters, **keys), None, None)._trials[0].config


def folder():
    (only,) = Path("runs").glob("sweep-*")
    return only


def ranked(*columns):
    with (folder() / "results.csv").open() as file:
        return [tuple(row[it] for it in columns) for row in csv.DictReader(file)]


def rerun(output):
    return shlex.split(output.partition("to rerun the winner: ")[2].partition("\n")[0])[3:]


@pytest.mark.parametrize(
    ("typed", "trained"),
    [
        ("--lr 1,2 --fast", ["--lr 1 --fast", "--lr 2 --fast"]),
        ("--lr=-1,-2", ["--lr=-1", "--lr=-2"]),
        ("--shift -1,-2", ["--shift -1", "--shift -2"]),
        ("--fast +a.b=8,16", ["--fast +a.b=8", "--fast +a.b=16"]),
        ("fit,test --sizes 1 2", ["fit --sizes 1 2", "test --sizes 1 2"]),
        ("--size 1,2 --size 3", ["--size 1 --size 3", "--size 2 --size 3"]),
        ("a=[1,2],[3] --b (1,2)", ["a=[1,2] --b (1,2)", "a=[3] --b (1,2)"]),
        (r"--a x\,y,'z,w' b='c,d'", ["--a x,y b='c,d'", "--a z,w b='c,d'"]),
        ("run.dir=a,b", ["run.dir=a", "run.dir=b"]),
    ],
)
def test_repeat_splits_the_scripts_words_as_it_splits_settings(typed, trained):
    repeat = Repeat(["run.dir=all", "--", write(SCRIPT), *typed.split()], None, [])
    assert [" ".join(it.config.script[1:]) for it in repeat._combinations] == trained


def test_repeat_keeps_a_scripts_key_apart_from_our_own():
    words = ["trainer.max_epochs=1,2", "--", write(SCRIPT), "trainer.max_epochs=3,4", "--lr", "1,2"]
    repeat = Repeat(words, None, ["lr"])
    last = repeat._combinations[-1]
    assert last.varied == {"trainer.max_epochs": "2", "script.trainer.max_epochs": "4", "--lr": "2"}
    assert (last.config.trainer, repeat._over) == ({"max_epochs": 2}, ["--lr"])


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["--", "train.py", "--lr", "1"], "needs a setting with several values"),
        (["--", "train.py", "--lr", "1,"], "--lr .* empty value"),
        (["--", "trian.py", "--lr", "1,2"], "Did you mean train.py"),
        (["run.seed=0,1", "--"], "must be followed by a script"),
    ],
)
def test_repeat_refuses_bad_words_before_anything_runs(words, expected):
    write(SCRIPT)
    with pytest.raises(Refusal, match=expected):
        Repeat(words, None, [])
    assert not Path("runs").exists()


@linux
@pytest.mark.thorough
def test_repeat_averages_over_a_scripts_seed_and_runs_and_compare_show_its_flags():
    secret = "kq83hd72Lsn4xw91"
    script = ["--", write(SCRIPT), "--token", secret, "--out", "a.json", "--save", "a.pt"]
    script += ["--database=a.db", "--seed=0,1", "--lr"]
    output = command("repeat", *script, "0.05", deadline=300).output
    assert output.index("trial-001 finished") < output.index("trial-002 started")
    output += command("repeat", *script, "0.05,0.0001", deadline=300).output
    assert "2 of 4 trials" in output
    assert "--lr=0.05, over --seed" in output
    assert "--lr=0.05 is ahead of --lr=0.0001" in output
    trained = [(it["lr"], it["seed"]) for it in results()]
    assert trained == [(0.05, 0), (0.05, 1), (0.0001, 0), (0.0001, 1)]

    (trials,) = Path("runs").iterdir()
    listed = json.loads(command("runs", "--json").output)
    assert {(it["metric"], it["version"]) for it in listed} == {("val_loss", 1)}
    assert [it["settings"] for it in listed if it["name"].endswith("004")] == [
        {"--seed": "1", "--lr": "0.0001"}
    ]
    compared = command("compare", trials).output
    assert "--lr=0.05, over --seed" in compared
    assert "--seed=1 --lr=0.0001" in Path("runs/compare.html").read_text()
    assert secret not in output + compared + str(contents("runs"))


def test_a_scripts_settings_have_the_names_of_its_flags():
    words = ["-m", "a.b", "fit", "--fast", "--sizes", "1", "2", "--tag=a", "--tag=b", "run.seed=5"]
    script = {"command": [*words, "data=x", "--lr=1"], "wandb_config": {"lr": 1, "a": {"b": 2}}}
    assert settings_of({"script": script, "data": None, "run": {"seed": 0}}) == {
        **{"script": "-m a.b", "argument 1": "fit", "--fast": True, "--sizes": "1 2"},
        **{"--tag": "a b", "script.run.seed": "5", "data": "x", "--lr": "1", "a.b": 2},
        "run.seed": 0,
    }


VALUES = {"lr": 1e-5, "on": True, "off": False, "no": None, "a.b": [1, "x"], "text": "None"}
VALUES |= {"group": {"inner": "0.5"}, "path": "${a}/b c"}


@pytest.mark.parametrize(
    "macro",
    [
        *("args", "args_no_hyphens", "args_no_equals", "args_no_boolean_flags", "args_json"),
        *("args_append_hydra", "args_override_hydra"),
    ],
)
def test_macros_are_spelled_as_wandb_spells_them(macro):
    parameters = {key: {"value": value} for key, value in VALUES.items()}
    words = [*PYTHON, "${program}", f"${{{macro}}}", "last"]
    nested = parameters | {"group": {"parameters": {"inner": {"value": "0.5"}}}}
    config = first_trial(nested, program=write(SCRIPT), command=words)
    expected = create_sweep_command_args({"args": parameters})[macro]
    assert config.script == ("train.py", *expected, "last")
    assert config.wandb_config == VALUES


@pytest.mark.parametrize(
    ("words", "script"),
    [
        (None, "train.py --lr=0.05"),
        (["python3", "-u", "train.py", "train", "${args}"], "train.py train --lr=0.05"),
        ([*PYTHON, "-m", "train", "${args_no_hyphens}"], "-m train lr=0.05"),
        ([*OURS, "run.seed=3", "--", "${program}", "${args}"], "train.py --lr=0.05"),
        (["${env}", "A=b", "uv", "run", "python", "${program}"], "train.py"),
    ],
)
def test_ways_to_name_a_script(words, script):
    config = first_trial(program=write(SCRIPT), **({"command": words} if words else {}))
    assert (" ".join(config.script), config.wandb_config) == (script, {"lr": 0.05})


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"program": "trian.py"}, "no script trian.py. Did you mean train.py"),
        ({"command": ["torchrun", "train.py", "${args}"]}, "through torchrun"),
        ({"command": [*PYTHON, "train.py", "${arg}"]}, "unknown macro"),
        ({"command": [*PYTHON, "${program}", "${args}"]}, "command must"),
        ({"command": [*OURS, "run.sede=1", "--", "train.py", "${args}"]}, "run.sede"),
    ],
)
def test_bad_command_is_explained(keys, expected):
    write(SCRIPT)
    with pytest.raises(Refusal, match=expected):
        first_trial(**keys)


def test_a_configs_sweep_keeps_its_meaning_and_its_folder_beside_a_program():
    levels, ours = {"model.level": {"values": [0, 1]}}, ["train", scripted_config(), "${args}"]

    def digest(**keys):
        space = SearchSpace(sweep_file(levels, **keys))
        return space.command.script or space.digest

    default, named = digest(), digest(command=ours)
    assert digest(program="gone.py") == digest(program="groundrod") == default
    assert digest(program=write(SCRIPT), command=[*OURS[:-1], *ours]) == named
    assert digest(program="train.py", command=[*PYTHON, "${program}", *ours]) == named
    assert "train.py is not run" in next(SearchSpace(Path("sweep.yaml")).without_effect())
    assert digest(program="train.py") == ["train.py", "${args}"]
    Path("runs", f"sweep-sweep-{default}").mkdir(parents=True)
    assert digest(program="train.py") == default


def test_our_own_settings_are_varied_only_by_a_macro_before_the_script():
    parameters = RATES | {"trainer.max_epochs": {"value": 7}, "run.seed": {"value": 3}}
    config = first_trial(parameters, program=write(SCRIPT))
    assert config.script[2:] == ("--trainer.max_epochs=7", "--run.seed=3")
    assert (config.trainer, config.run.seed) == ({}, 0)
    (note,) = SearchSpace(Path("sweep.yaml")).without_effect()
    assert "trainer.max_epochs, run.seed" in note

    config = first_trial(parameters, command=[*OURS, "${args}", "--", "train.py", "${args}"])
    assert (config.trainer, config.run.seed) == ({"max_epochs": 7}, 3)
    assert (config.script[1:], config.wandb_config) == (("--lr=0.05",), {"lr": 0.05})


@linux
def test_sweep_stops_a_trial_early_and_takes_no_output_for_an_input():
    secret = "kq83hd72Lsn4xw91"
    rates = {"lr": {"values": [0.05, 0.0001, 0.06]}, "token": {"value": secret}}
    halving = {"metric": {"name": "val_loss"}}
    halving |= {"early_terminate": {"type": "hyperband", "min_iter": 1, "eta": 1.5}}
    sweep_file(rates | {"out": {"value": "result.json"}}, program=write(SCRIPT), **halving)
    output = sweep()
    assert sorted(ranked("trial", "status")) == [
        *(("trial-001", "finished"), ("trial-002", "stopped_early"), ("trial-003", "finished"))
    ]
    assert "-- train.py --lr=0.0" in output
    assert secret not in output + str(contents("runs"))
    assert "changed" not in sweep()
    assert "Ranked apart" not in command("runs").output


@linux
@pytest.mark.parametrize("script", [["train.py"], ["-m", "train"]])
def test_edit_of_the_script_reaches_no_trial(script):
    edit = 'Path("train.py").write_text("raise SystemExit(9)") if lr < 0.01 else 0'
    write(SCRIPT.replace("# before", edit))
    sweep_file({"lr": {"values": [0.0001, 0.05]}}, command=[*PYTHON, *script, "${args}"])
    sweep()
    assert ranked("lr", "status") == [("0.05", "finished"), ("0.0001", "finished")]
    assert Path("train.py").read_text() == "raise SystemExit(9)"


@linux
@pytest.mark.thorough
def test_wandb_config_has_the_parameters_in_a_trial_its_resume_and_the_winners_rerun():
    reading = "import wandb; wandb.init(config={'lr': 1.0}); lr = wandb.config.lr"
    program = write(SCRIPT.replace("# before", reading))
    sweep_file(program=program, command=[*PYTHON, "${program}"])
    output = sweep(fault="0.0001 15")
    assert ranked("lr", "status") == [("0.05", "finished"), ("0.0001", "failed")]
    assert "lowest val_loss" in output  # which the script's ModelCheckpoint watches
    assert "resumed from last.ckpt" in command("resume", folder() / "trial-002").output
    assert "0 of 2 trials" in sweep()
    train, *words = rerun(output)
    command(train, "run.dir=again", *words)
    assert [it["lr"] for it in results()] == [0.05, 0.0001, 0.05]
    assert summary("again")["best"] == summary(folder() / "trial-001")["best"]
    assert "lr=0.0001" in command("runs").output


@linux
def test_script_that_reads_no_parameter_is_refused():
    sweep_file(program=write(SCRIPT), command=[*PYTHON, "${program}"])
    assert "the very same values, whatever their lr" in sweep(expect=2)


@linux
def test_parameters_in_a_json_file_and_a_resume_by_the_sweep():
    write(SCRIPT.replace("# before", "lr = json.loads(Path(arguments.config).read_text())['lr']"))
    sweep_file(command=[*PYTHON, "train.py", "--config", "${args_json_file}"])
    sweep(fault="0.05 15")
    assert "1 of 2 trials" in sweep()
    assert "resumed from last.ckpt" in (folder() / "trial-001.log").read_text()
    assert [it["lr"] for it in results()] == [0.0001, 0.05]


@linux
@pytest.mark.parametrize("settings", [[], ["trainer.strategy=ddp_fork", "trainer.devices=2"]])
def test_trial_may_not_load_another_trials_checkpoint(settings):
    write(SCRIPT.replace("best.best_model_path", "'ckpts/best.ckpt'"))
    words = ["repeat", *settings, "--", "train.py", "--lr", "0.05,0.01"]
    output = command(*words, expect=1, deadline=300).output
    assert "trial-002 would load ckpts/best.ckpt, which trial-001 has saved" in output
    assert [it["lr"] for it in results()] == [0.05]


@linux
def test_trials_with_folders_of_their_own_run_side_by_side():
    own = SCRIPT.replace('ModelCheckpoint("ckpts"', 'ModelCheckpoint(f"ckpts/{lr}"')
    write(own.replace('CSVLogger(".")', 'CSVLogger(".", version=str(lr))'))
    output = command("repeat", "--jobs=2", "--", "train.py", "--lr", "0.05,0.01", deadline=300)
    assert output.output.index("trial-002 started") < output.output.index("trial-001 finished")
    assert sorted(it["lr"] for it in results()) == [0.01, 0.05]
