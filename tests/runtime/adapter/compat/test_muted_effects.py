from pathlib import Path

import pytest
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import CSVLogger

from groundrod.runtime.adapter.compat.muted_effects import MutedLoggers, MutedWrites


def write_muted():
    Path("old.txt").write_text("old")
    writes = MutedWrites()
    with Path("open.txt").open("w") as file:
        writes.files = {"model.file": file}
        writes.begin()
        with writes:
            with Path("old.txt").open("a") as old:
                old.write(" and new")
            Path("new.txt").write_text("new")
            file.write("lost")
            seen = Path("old.txt").read_text(), Path("new.txt").read_text()
        writes.end()
        file.write("kept")
    return seen, writes.written


@pytest.mark.in_fork
def test_writes_are_seen_by_their_own_code_alone():
    assert write_muted() == (("old and new", "new"), "model.file")
    assert {it.name: it.read_text() for it in Path().glob("*.txt")} == {
        "old.txt": "old",
        "open.txt": "kept",
    }


def test_a_logger_only_notes_its_use():
    trainer = Trainer(accelerator="cpu", logger=(logger := CSVLogger("logs")))
    with (muted := MutedLoggers(trainer)):
        assert isinstance(trainer.logger, CSVLogger)
        assert not muted.were_used
        trainer.logger.experiment.log_metrics({"a": 1})
    assert (muted.were_used, trainer.logger, Path("logs").exists()) == (True, logger, False)
