import os
import shutil
from pathlib import Path

import pytest

from groundrod.runtime.adapter.compat.repeated_writes import RepeatedWrites

pytestmark = pytest.mark.in_fork


def start_of_a_script(stamp):
    shutil.rmtree("out", ignore_errors=True)
    Path("out").mkdir()
    with Path("history").open("a") as file:
        file.write("started\n")
    Path("out/fold").write_text(stamp)
    Path(stamp).mkdir()
    Path(stamp, "settings").write_text(Path("out/fold").read_text())
    return open("log", "a")  # noqa: PTH123


def test_further_rank_changes_nothing_and_takes_its_own_files_away():
    start_of_a_script("first").close()
    Path("out/best.ckpt").touch()
    (writes := RepeatedWrites(takes_over=False)).begin()
    with start_of_a_script("second") as log:
        writes.end()
        log.write("twice")
    assert Path("second/settings").read_text() == "second"
    writes.remove_strays()
    assert sorted(os.listdir()) == ["first", "history", "log", "out"]  # noqa: PTH208
    assert Path("out/best.ckpt").exists()
    texts = [Path(it).read_text() for it in ("history", "out/fold", "log")]
    assert texts == ["started\n", "first", ""]


def test_resume_appends_nothing_twice_and_then_goes_on_in_the_real_files():
    with start_of_a_script("first") as log:
        log.write("one\n")
    Path("out/best.ckpt").touch()
    (writes := RepeatedWrites(takes_over=True)).begin()
    with start_of_a_script("second") as log:
        log.write("one\n")
        writes.end()
        log.write("two\n")
    assert Path("out/best.ckpt").exists()
    assert [Path(it).read_text() for it in ("history", "log")] == ["started\n", "one\ntwo\n"]


def save_by_a_rename(text):
    Path("part").write_text(text)
    Path("part").replace("result")


@pytest.mark.parametrize(("takes_over", "left"), [(False, "first"), (True, "second")])
def test_only_a_resume_replaces_a_file_by_renaming_another(takes_over, left):
    save_by_a_rename("first")
    (writes := RepeatedWrites(takes_over)).begin()
    save_by_a_rename("second")
    assert Path("result").read_text() == "second"
    writes.end()
    assert (os.listdir(), Path("result").read_text()) == (["result"], left)  # noqa: PTH208


def test_file_that_another_process_has_just_written_is_not_deleted():
    (writes := RepeatedWrites(takes_over=False)).begin()
    os.system("echo new > theirs")
    Path("theirs").unlink()
    writes.remove_strays()
    assert Path("theirs").exists()
