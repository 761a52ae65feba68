import os
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

from groundrod.runtime.common.config.config import load_config
from groundrod.runtime.common.packages import installed, pins
from groundrod.runtime.supervisor.git_state import Repository

from harness import TESTS
from scripted import written_run
from warm import checkpoint, command, contents, linux, summary

pytestmark = linux
MODULE = """\
import scripted
class Model(scripted.Scripted):
    def __init__(self, log: str, level: float = 0):
        super().__init__(level)
        token = "the"
"""


def git(*words, cwd=None):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    subprocess.run(["git", *identity, *words], cwd=cwd, check=True, capture_output=True)


def test_patch_rebuilds_the_code_and_the_printed_command_repeats_the_run():
    os.environ["HF_TOKEN"] = "hf_from_the_environment"
    files = {"edited.txt": b"a\n", "deleted.py": b"b\n", "blob": b"\0\1", "large": b"0"}
    for name, content in files.items():
        Path(name).write_bytes(content)
    git("init"), git("add", "."), git("commit", "-m", "Start"), git("clone", ".", "runs/clone")
    Path("deleted.py").unlink()
    Path("large").write_bytes(b"1" * 2**21)
    Path("my task").mkdir()
    changed = {
        "edited.txt": b"caf\xe9\r\n",
        "blob": b"\0\2",
        "empty.py": b"",
        "my task/mine.py": MODULE.rstrip().encode(),
        "my task/mine.yaml": b"model: {_target_: mine.Model, log: '${run.dir}/log'}\r\n",
    }
    secrets = {
        "keys.yaml": b"api_key: typed-in-a-file\n",
        "keys.py": b"A = 'hf_from_the_environment'",
    }
    for name, content in (changed | secrets).items():
        Path(name).write_bytes(content)

    output = command("train", "my task/mine.yaml", "run.dir=runs/a", "run.seed=3").output
    git("apply", "../a/uncommitted.patch", cwd="runs/clone")
    assert {name: Path("runs/clone", name).read_bytes() for name in changed} == changed
    assert not Path("runs/clone/deleted.py").exists()
    for name in secrets:
        assert not Path("runs/clone", name).exists()
        assert f"holds a secret: {name!r}".encode() in Path("runs/a/uncommitted.patch").read_bytes()
    assert b"Left out for its size: 'large'" in Path("runs/a/uncommitted.patch").read_bytes()
    assert (
        f"\ntorch=={torch.__version__.partition('+')[0]}" in Path("runs/a/packages.txt").read_text()
    )

    Path("my task/mine.yaml").write_text("model: gone")
    before = contents("runs/a")
    again = command(*shlex.split(output.partition("to repeat: ")[2].partition("\n")[0])[3:])
    assert "note: the code has changed" in again.output
    assert "packages differ" not in again.output
    assert contents("runs/a") == before
    assert "log: runs/a-again/log" in Path("runs/a-again/config.yaml").read_text()
    first, second = (checkpoint(it)["state_dict"] for it in ("runs/a", "runs/a-again"))
    torch.testing.assert_close(first, second, rtol=0, atol=0)

    assert (
        "needs a named one"
        in command("train", "runs/a/config.yaml", "run.dir=null", expect=2).output
    )

    command("resume", "runs/a", "trainer.max_epochs=4")
    assert b"model: gone" in Path("runs/a/uncommitted-2.patch").read_bytes()
    assert not Path("runs/a/packages-2.txt").exists()
    assert summary("runs/a")["resumes"][0]["git"]["dirty"]


def test_patch_does_not_show_a_secret_that_was_taken_out():
    for name in ("edited.py", "moved.py", "kept.py"):
        Path(name).write_text("size = 1\n" if name == "kept.py" else "password = 'tiger1234'\n")
    git("init"), git("add", "."), git("commit", "-m", "Start"), git("mv", "moved.py", "new.py")
    for name in ("edited.py", "kept.py"):
        Path(name).write_text("size = 2\n")
    repository = Repository(Path.cwd())
    patch = repository.patch("HEAD", [])
    assert patch.with_secrets == ["edited.py", "moved.py", "new.py"]
    assert "tiger" not in patch.text
    assert "-size = 1\n+size = 2\n" in patch.text

    Path("new.py").write_text("password = 'maple5678'\n")
    assert repository.patch("HEAD", []).text == patch.text
    Path("new.py").write_text("password = 'maple5678'\nsize = 3\n")
    assert repository.patch("HEAD", []).text != patch.text


def test_a_runs_config_gains_nothing_from_a_later_base_file(monkeypatch):
    Path("base.yaml").write_text("trainer: {accumulate_grad_batches: 4}\n")
    monkeypatch.setattr("groundrod.runtime.common.config.merge.BASE", Path("base.yaml").absolute())
    stored = written_run("a", {"loss": [1]}) / "config.yaml"
    assert load_config([str(stored)]).trainer == {}
    assert load_config([shutil.copy(stored, "copy.yaml")]).trainer == {"accumulate_grad_batches": 4}


def test_pins_name_every_package_but_the_project():
    lines = [line.split()[0] for line in pins().splitlines()]
    assert f"pytest=={pytest.__version__}" in lines
    assert len(lines) == len(installed()) > 30
    assert not [line for line in lines if "+" in line or line.startswith("groundrod")]


def wheel(name, version, *needs):
    about = f"{name}-{version}.dist-info"
    fields = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {it}" for it in needs)]
    with zipfile.ZipFile(f"{name}-{version}-py3-none-any.whl", "w") as archive:
        archive.writestr(f"{about}/METADATA", "\n".join(["Metadata-Version: 2.1", *fields]))
        archive.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr(f"{about}/RECORD", "")


@pytest.mark.thorough
def test_make_install_goes_back_to_the_pins():
    """With the real pip, on a project that has one dependency, in a folder of wheels."""
    wheel("dep", "1.0"), wheel("dep", "2.0"), wheel("project", "1.0", "dep")
    Path("pyproject.toml").write_text(
        '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    )
    Path("backend.py").write_text(
        "import shutil\ndef build_editable(folder, *_, **__):\n"
        "    shutil.copy(name := 'project-1.0-py3-none-any.whl', folder)\n    return name\n"
    )
    shutil.copy(TESTS.parent / "Makefile", ".")
    shutil.copytree(TESTS.parent / "scripts", "scripts")
    environment = {"PATH": os.environ["PATH"], "USE_UV": "0", "PIP_CONFIG_FILE": os.devnull}
    environment |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "."}

    def installed_by_make():
        line = ["make", "install", "EXTRA=base", f"SYSTEM_PYTHON={sys.executable}"]
        subprocess.run(line, env=environment, check=True, timeout=120)
        return [path.name for path in Path(".venv").glob("lib/*/site-packages/dep-*")]

    assert installed_by_make() == ["dep-2.0.dist-info"]
    Path("requirements.lock").write_text("dep==1.0  # +cpu\nunused==1\n")
    os.utime("requirements.lock", (0, 0))
    assert installed_by_make() == ["dep-1.0.dist-info"]
