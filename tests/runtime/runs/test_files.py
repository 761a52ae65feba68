import csv
import json
import sys
from pathlib import Path

import pytest

from groundrod.runtime import Refusal
from groundrod.runtime.runs.folder import RunFolder, replacing
from groundrod.runtime.runs.metrics import MetricsFile
from groundrod.runtime.runs.screen import Position, Screen


def test_launches_never_share_a_folder():
    held = [RunFolder.create(name, "x") for name in (None, None, None, "mine")]
    assert len({folder.path for folder in held}) == 4
    with pytest.raises(Refusal, match="already holds a run"):
        RunFolder.create("mine", "x")
    with pytest.raises(Refusal, match="can't make the run folder"):
        RunFolder.create("mine/.lock/below", "x")


def test_failed_write_leaves_the_old_file(tmp_path):
    def write_half():
        with replacing(tmp_path / "file") as file:
            file.write(b"half")
            raise OSError("disk full")

    (tmp_path / "file").write_text("whole")
    with pytest.raises(OSError, match="disk full"):
        write_half()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["whole"]


def test_metrics_gain_columns_and_names_stay_text():
    metrics = MetricsFile(RunFolder.create("run", "x"))
    metrics.truncate(0)
    metrics.append(1, {"loss": -0.5})
    metrics.append(2, {'=a,"b"': 1.0})
    assert list(csv.reader(Path("run/metrics.csv").read_text().splitlines())) == [
        ["step", "epoch", "loss", '\'=a,"b"'],
        ["1", "", "-0.5", ""],
        ["2", "", "", "1.0"],
    ]
    with Path("run/metrics.csv").open("a") as file:
        file.write("3,,0.")  # cut short by a kill
    assert MetricsFile(RunFolder(Path("run"))).truncate(5) == (2, {"loss": -0.5, '=a,"b"': 1.0})


def test_newer_format_is_refused():
    RunFolder.create("run", "x").write("summary.json", '{"format_version": 2, "metrics": []}')
    with pytest.raises(Refusal, match="newer format_version"):
        RunFolder.find("run")


def test_summary_is_strict_json():
    RunFolder.create("run", "x").write_summary({"metrics": {"loss": float("nan")}})
    assert json.loads(Path("run/summary.json").read_text())["metrics"] == {"loss": None}


@pytest.mark.parametrize("terminal", [True, False])
def test_bar_is_for_terminals_and_never_reaches_the_log(capsys, monkeypatch, terminal):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
    screen = Screen()
    screen.keep_in(Path("log"))
    for done in range(1, 101):
        screen.show(Position("epoch 1", done, 100, 2.0, {"loss": 0.5}, finished=done == 100))
    line = "epoch 1: 100/100 batches in 2.0s  loss=0.5\n"
    shown = capsys.readouterr().out
    assert "50%" in shown if terminal else shown == line
    assert Path("log").read_text() == line
