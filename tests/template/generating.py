"""Generate projects as users do."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run(*command, check=True, **options):
    words = [str(word) for word in command]
    result = subprocess.run(words, capture_output=True, encoding="utf-8", timeout=240, **options)
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def python(*arguments, **options):
    return run(sys.executable, "-m", *arguments, **options)


def generate(*arguments, source=ROOT, prompts=None, check=True):
    folders = {name: str(Path(name).absolute()) for name in ("cookiecutters_dir", "replay_dir")}
    Path("cookiecutter.yaml").write_text(json.dumps(folders))
    flags = ["--config-file=cookiecutter.yaml", "-o", "out"] + ([] if prompts else ["--no-input"])
    return python("cookiecutter", *flags, source, *arguments, input=prompts, check=check)


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    files = (path for path in files if "__pycache__" not in path.parts)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def commit(folder):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "--all"], [*identity, "commit", "-m", "Change"]):
        run("git", *command, cwd=folder)


def copy_template():
    ignored = shutil.ignore_patterns(".git", ".venv", ".*_cache", "__pycache__", "data", "dist")
    for entry in ROOT.iterdir():
        if entry.name != "runs" and not ignored(ROOT, [entry.name]):
            Path("template").mkdir(exist_ok=True)
            copy = shutil.copytree if entry.is_dir() else shutil.copy
            copy(entry, Path("template", entry.name))


def append(path, line):
    path.write_bytes(path.read_bytes() + line.encode())
