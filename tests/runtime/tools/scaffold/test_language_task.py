import csv
import io
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from new_tasks import new
from transformers import AutoModelForCausalLM, AutoTokenizer

import groundrod
from groundrod.runtime import Refusal
from groundrod.runtime.tools.scaffold import language

from warm import checkpoint, command, linux, summary

pytestmark = [linux, pytest.mark.in_fork]
TEXT = "première ligne\n漢字 and more\n" * 9


def tokens(**options):
    data = language.Data(**options)
    data.trainer = SimpleNamespace(lightning_module=SimpleNamespace(tokenizer=TOKENIZER))
    return np.fromfile(data.token_file(), np.int32).tolist()


TOKENIZER = language.byte_tokenizer()


def test_a_file_gives_the_same_tokens_however_it_was_saved_or_else_the_cause():
    Path("texts").mkdir()
    Path("texts/a.txt").write_bytes(TEXT.encode())
    Path("texts/b.TXT").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    assert TOKENIZER.decode(tokens(path=Path("texts"))) == f"{TEXT}{language.END}" * 2
    Path("texts/a.txt").write_bytes(TEXT.encode("utf-16"))
    with pytest.raises(Refusal, match=r"a\.txt can't be read as utf-8"):
        tokens(path=Path("texts"))
    assert TOKENIZER.decode(tokens(path=Path("texts/a.txt"), encoding="utf-16")[:-1]) == TEXT
    assert len([*Path("data/.tokens").iterdir()]) == 2


@pytest.mark.parametrize("count", [9, 10, 45, 403])
def test_each_token_is_predicted_once_in_training_or_in_validation(count):
    np.arange(count, dtype=np.int32).tofile("t.bin")
    sides = [language.Rows(Path("t.bin"), 4, 0.2, 7, trains) for trains in (True, False)]
    targets = [it for rows in sides for n in range(len(rows)) for it in rows[n][1:].tolist()]
    assert sorted(targets) == [*range(1, (count - 1) // 4 * 4 + 1)]
    assert 1 <= len(sides[1]) <= 7


@pytest.mark.thorough
def test_it_learns_continues_a_prompt_and_is_handed_over():
    new("language")
    command("train", "configs/mine.yaml", "run.dir=run")
    assert summary("run")["metrics"]["val/loss"] < 0.5
    assert Path("run/report.html").read_text().count(">The miller<") == 3
    Path("prompts.txt").write_text("At dawn the sail\n")
    (row,) = csv.DictReader(io.StringIO(command("predict", "run", "prompts.txt").output))
    assert row["continuation"].startswith("or ")
    assert "The miller" in command("predict", "run").output
    assert "[any, any]" in command("export", "run").output
    command("export", "run", "--format=safetensors")
    ids = AutoTokenizer.from_pretrained("run/pretrained")("The", return_tensors="pt")["input_ids"]
    logits = AutoModelForCausalLM.from_pretrained("run/pretrained")(ids).logits
    torch.testing.assert_close(logits, groundrod.load("run").model(ids))
    torch.testing.assert_close(logits, torch.export.load("run/model.pt2").module()(ids))

    words = "train", "configs/mine.yaml", "model.name=run/pretrained", "trainer.max_steps=4"
    command(*words, "run.dir=tuned")
    shutil.rmtree("run")
    command("resume", "tuned", "trainer.max_steps=8")
    assert checkpoint("tuned")["global_step"] == 8
    assert "The miller" in command("predict", "tuned").output
    assert "no language model that can be read" in command(*words, expect=2).output
