"""The starting points, as `new` writes them."""

import csv
import io
import json
import shutil
import tomllib
from importlib.util import find_spec
from pathlib import Path

import pandas as pd
import pytest
import torch
from new_tasks import new

import groundrod
from groundrod.runtime.tools.scaffold import table
from groundrod.runtime.tools.scaffold.new_task import add_dependencies

from warm import checkpoint, command, linux, summary

pytestmark = [linux, pytest.mark.in_fork]


def train(*settings):
    command("train", "configs/mine.yaml", "run.dir=run", *settings)
    return summary("run")["metrics"]


def predict(text):
    Path("new.csv").write_text(text)
    return list(csv.DictReader(io.StringIO(command("predict", "run", "new.csv").output)))


@pytest.mark.parametrize("kind", ["table", "text", "language"])
@pytest.mark.thorough
def test_check_finds_nothing(kind):
    new(kind)
    assert json.loads(command("check", "configs/mine.yaml", "--json").output)["findings"] == []


def test_table_classifies_and_needs_no_data_to_predict():
    sample = new("table")
    assert train()["test/acc"] > 0.95
    assert "sold, 2 classes; numbers: area, rooms" in Path("run/train.log").read_text()
    sample.unlink()
    command("export", "run", "--format=safetensors")
    facts = json.loads(Path("run/model.json").read_bytes())
    assert (facts["class_names"], [*facts["data"]["categories"]]) == (["no", "yes"], ["district"])
    rows = predict("price;district;age;rooms;area\n200;hills;;3;80,5\n600;unheard of;10;3;80\n")
    assert [(it["file"], it["row"], it["class"]) for it in rows] == [
        ("new.csv", "1", "yes"),
        ("new.csv", "2", "no"),
    ]
    assert "no column area" in command("predict", "run", "configs/mine.yaml", expect=2).output


@pytest.mark.thorough
def test_table_regresses_on_two_ranks_and_scales_by_the_training_rows():
    pd.read_csv(new("table")).to_parquet("flats.parquet")
    words = ["data.path=flats.parquet", "data.target=price", "trainer.max_epochs=10"]
    assert train(*words, "trainer.strategy=ddp_fork", "trainer.devices=2")["test/mae"] < 20
    (row,) = predict("area,rooms,age,district,sold\n80,3,10,centre,no")
    assert float(row["prediction"]) == pytest.approx(450, abs=30)

    data = table.Data("price", Path("flats.parquet"))
    data.setup("fit")
    areas = {part: rows["area"].astype(float) for part, rows in data.parts.items()}
    saved = checkpoint("run")["state_dict"]["mean"][0].item()
    assert saved == pytest.approx(areas["train"].mean()) != pd.concat(areas.values()).mean()
    if find_spec("onnxscript"):
        assert "model.onnx matches" in command("export", "run", "--format=onnx").output


def test_table_tests_the_same_rows_after_an_edit_and_refuses_to_resume_with_other_columns():
    sample = new("table")
    loss = train("trainer.max_epochs=1")["test/loss"]
    data, rows = table.Data("sold", sample), pd.read_csv(sample)
    data.setup("fit")
    rows.drop(data.parts["train"].index[:5] - 1)[::-1].to_csv(sample, sep=";", decimal=",")
    assert f"{loss:.3f}"[:-1] in command("eval", "run").output

    config = Path("run/config.yaml").read_text()
    longer = ["resume", "run", "trainer.max_epochs=2"]
    assert "data.ignore can't become" in command(*longer, "data.ignore=[age]", expect=2).output
    assert Path("run/config.yaml").read_text() == config
    command(*longer)
    assert summary("run")["metrics"]["test/loss"] < loss


def test_text_learns_and_fine_tunes_from_a_folder():
    sample = new("text")
    assert train()["test/acc"] > 0.95
    rows = predict('text\n"the film was, well, superb"\nthe film was awful\n')
    assert [row["class"] for row in rows] == ["positive", "negative"]

    model = groundrod.load("run").model
    model.net.save_pretrained("local"), model.tokenizer.save_pretrained("local")
    sample.write_text(sample.read_text() + '"so so",neutral\n' * 9)
    words = ["model.name=local", "model.lr=0", "trainer.max_steps=1", "run.dir=tuned"]
    command("train", "configs/mine.yaml", *words)
    shutil.rmtree("local")
    tuned = groundrod.load("tuned").model
    assert tuned.tokenizer.get_vocab() == model.tokenizer.get_vocab()
    torch.testing.assert_close(tuned.net.bert.state_dict(), model.net.bert.state_dict())
    assert tuned.class_names == ["negative", "neutral", "positive"]


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["pt2", "onnx"])
def test_an_exported_text_model_takes_any_length(kind):
    new("text")
    train("trainer.max_steps=2")
    assert "[any, any] and [any, any]" in command("export", "run", f"--format={kind}").output
    assert Path("run/pretrained/tokenizer_config.json").exists()


def test_dependencies_are_added_once():
    path = Path("pyproject.toml")
    assert "Add these" in add_dependencies(Path(), "table")
    path.write_bytes(b'[project]\r\ndependencies = [\r\n    "Pandas==3",\r\n]\r\n')
    assert "added pyarrow" in add_dependencies(Path(), "text")
    assert add_dependencies(Path(), "table") is None
    assert len(tomllib.loads(path.read_text())["project"]["dependencies"]) == 4
