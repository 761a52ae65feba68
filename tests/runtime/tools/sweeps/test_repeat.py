import re
import statistics
from pathlib import Path

import pytest

from groundrod.runtime import Refusal
from groundrod.runtime.tools.sweeps.repeat import Repeat, split_values

from harness import TESTS
from scripted import scripted_config
from warm import command, linux, summary


@pytest.mark.parametrize(
    ("typed", "values"),
    [
        ("0, 1,2", ["0", "1", "2"]),
        ("[64,64],[128]", ["[64,64]", "[128]"]),
        ("{a: 1, b: '],'},null", ["{a: 1, b: '],'}", "null"]),
        ("'wide, slow'", ["'wide, slow'"]),
        ('"a,b",c', ['"a,b"', "c"]),
        (r"a\,b,C:\data", ["a,b", r"C:\data"]),
        ("it's,Ann's", ["it's", "Ann's"]),
        ("${oc.env:A,b}", ["${oc.env:A,b}"]),
    ],
)
def test_values_are_split_at_bare_commas(typed, values):
    assert split_values(typed) == values


@pytest.mark.parametrize(
    ("words", "over", "expected"),
    [
        (["run.seed=1"], [], "needs a setting with several values"),
        (["run.seed=0,", "1"], [], "empty value"),
        (["run.seed=0,1", "2"], [], "'2' .* is not a setting"),
        (["run.seed=0,x"], [], "run.seed"),
        (["run.seed=0,1"], ["run.sed"], "Did you mean run.seed"),
    ],
)
def test_bad_words_are_refused_before_anything_runs(words, over, expected):
    with pytest.raises(Refusal, match=expected):
        Repeat([scripted_config(), *words], None, over)
    assert not Path("runs").exists()


def row(output, group, metric):
    table = output.partition(f"\n{group}\n")[2]
    return [float(it) for it in re.search(rf"{metric} (.*)", table)[1].split()]


@linux
@pytest.mark.thorough
def test_each_setting_gets_its_spread_over_seeds_and_only_what_is_missing_runs():
    words = ["repeat", scripted_config(), "model.level=1,0", "model.note='a,b'"]
    assert "2 of 2 trials" in command(*words, "model.level=1", "run.seed=0,00,1").output
    Path("mine.py").write_text("edited = True")
    output = command(*words, "run.seed=2,1,0").output
    assert "4 of 6 trials" in output
    assert "changed" not in output  # no trial has imported that file
    (folder,) = Path("runs").iterdir()
    configs = {it.parent: it.read_text() for it in folder.glob("*/config.yaml")}
    assert all("note: a,b\n" in it for it in configs.values())
    scores = [
        summary(at)["metrics"]["test/score"] for at, it in configs.items() if "level: 0" in it
    ]
    expected = [statistics.mean(scores), statistics.stdev(scores), min(scores), max(scores), 3]
    group = "model.level=0, over run.seed"
    assert row(output, group, "test/score") == pytest.approx(expected, rel=1e-4)
    assert row(output, group, "lowest val/loss") == [1, 0, 1, 1, 3]
    assert "model.level=0 is ahead of model.level=1 by 1 in the lowest val/loss" in output
    assert (folder / "report.html").read_text().count("<polygon") == 4  # and for the speed

    Path("task.yaml").write_text(
        Path("task.yaml").read_text().replace("cpu,", "cpu, max_epochs: 1,")
    )
    output = command(*words[:2], "model.level=0,bad", words[3], "run.seed=0,0,0,7", expect=1).output
    assert "4 of 4 trials" in output
    assert "2 of 4 runs have not finished" in output
    assert row(output, group, "val/loss") == [3, 0, 3, 3, 2]


@linux
def test_cross_validation_as_the_docs_show_it():
    page = (TESTS.parent / "docs/comparing.md").read_text()
    Path("folds.py").write_text(
        "import torch, scripted\nfrom lightning.pytorch import LightningDataModule\n"
        "from torch.utils.data import DataLoader, Subset\n"
        "def load_rows(): return torch.arange(9.0)[:, None]\n"
        "class Model(scripted.Scripted):\n"
        "    test_step = None\n"
        "    def validation_step(self, rows): self.log('val/loss', rows.sum())\n"
        + re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    )
    words = [scripted_config(), "model._target_=folds.Model", "data._target_=folds.Folds"]
    output = command("repeat", *words, "data.fold=0,1,2").output
    mean, *_, count = row(output, "all runs, over data.fold", "lowest val/loss")
    assert (mean, count) == (sum(range(9)) / 3, 3)  # each row was held out once


@linux
def test_a_trial_gives_what_it_gives_alone_whatever_another_has_imported():
    (libraries := Path("site-packages").absolute()).mkdir()
    (libraries / "doubles.py").write_text("import torch\ntorch.set_default_dtype(torch.float64)\n")
    (libraries / "tables.py").write_text("import torch\nBYTES = torch.ones(1).element_size()\n")
    start = f"import sys, torch, scripted\nsys.path.append({str(libraries)!r})\n"
    end = "import tables\nclass Model(scripted.Scripted):\n"
    end += "    def test_step(self, batch): self.log('bytes', float(tables.BYTES))\n"
    middles = {"a": "import doubles\n", "b": "", "c": "torch.set_default_dtype(torch.float64)\n"}
    for name, middle in middles.items():
        Path(f"{name}.py").write_text(start + middle + end)
    words = ["model._target_=a.Model,b.Model,c.Model", "trainer.max_epochs=1", "run.dir=all"]
    command("repeat", scripted_config(), *words, "--jobs=1")
    assert [summary(f"all/trial-00{it}")["metrics"]["bytes"] for it in "123"] == [8, 4, 8]


@linux
def test_failed_seeds_count_against_their_setting_and_are_named():
    Path("mine.py").write_text(
        "import scripted\nclass Model(scripted.Scripted):\n"
        "    def training_step(self, batch):\n"
        "        diverges = self.trainer.default_root_dir.endswith('trial-002')\n"
        "        return super().training_step(batch) * float('nan' if diverges else 1)\n"
    )
    words = ["model._target_=mine.Model", "trainer.max_epochs=1"]
    output = command(
        "repeat", scripted_config(), *words, "model.level=0,5", "run.seed=0,1", expect=1
    ).output
    assert re.search(r"model.level=0: 1 of 2 runs failed .*: trial-002 \(run.seed=1\)", output)
    assert "model.level=5 is ahead of model.level=0, since a smaller share" in output


@linux
def test_the_users_files_in_the_folder_stay():
    Path("all").mkdir()
    for name in (mine := ("report.html", "trial-001.log")):
        Path("all", name).write_text("mine")
    output = command("repeat", scripted_config(), "run.seed=0,1", "run.dir=all").output
    assert [Path("all", name).read_text() for name in mine] == ["mine", "mine"]
    assert "page: all/report-2.html" in output
