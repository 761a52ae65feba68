"""The commit that a run was made from, and what differed from it."""

import difflib
import re
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

from ..config.secret_names import is_secret
from ..project import SOURCE
from ..storage.summary import GitState

_NO_COMMIT = "(initial)"
_SOURCES = ("*.py", "*.yaml", "*.yml", "*.toml")  # the untracked files that are kept
_LARGEST_FILE, _LARGEST_PATCH = 2**20, 10 * 2**20
_SHORTEST_IN_CODE = 8  # of a secret, so that `token = "the"` stays
_SETTING = re.compile(
    r"""(?<![\w.-])([\w.-]+)["']? *(?:: *str *=|[:=]) *(["']?)([^\s"'(){}\[\],$]+)"""
)


@dataclass(frozen=True)
class Repository:
    root: Path

    @classmethod
    def around(cls, folder: Path) -> Self | None:
        root = cls(folder).git("rev-parse", "--show-toplevel").rstrip("\r\n")
        return cls(Path(root)) if root else None

    def git(self, *words: str) -> str:
        """Return what git prints, which is nothing if it fails or is missing."""
        command = ["git", "--no-optional-locks", "-c", "core.fsmonitor=", *words]
        try:
            done = subprocess.run(command, cwd=self.root, capture_output=True, timeout=10)
        except (OSError, subprocess.SubprocessError):
            return ""
        return "" if done.returncode else done.stdout.decode(errors="surrogateescape")

    def _names(self, command: str, *words: str) -> list[str]:
        return self.git(command, "-z", *words).split("\0")[:-1]

    def state(self) -> GitState | None:
        lines = self.git("status", "--porcelain=v2", "--branch").splitlines()
        commits = [line.split()[-1] for line in lines if line.startswith("# branch.oid")]
        dirty = any(not line.startswith("#") for line in lines)
        return GitState(commit=commits[0], dirty=dirty) if commits else None

    def patch(self, commit: str) -> str:
        """Return what `git apply` needs to make today's code from that commit."""
        if commit == _NO_COMMIT:
            changes, new = "", self._names("ls-files", "-co", "--exclude-standard", *_SOURCES)
        else:
            changes = self._changes()
            new = self._names("ls-files", "--others", "--exclude-standard", *_SOURCES)
        return _without_named_secrets(changes + "".join(self._new_files(new)))

    def _changes(self) -> str:
        large = [it for it in self._names("diff", "HEAD", "--name-only") if self._is_large(it)]
        plain = ["--binary", "--no-color", "--no-ext-diff", "--no-textconv", "--unified=3"]
        plain += ["--src-prefix=a/", "--dst-prefix=b/"]
        text = self.git("diff", "HEAD", *plain, "--", *(f":(exclude,literal){it}" for it in large))
        if len(text) > _LARGEST_PATCH:
            return "# Left out for their size: the changes to all tracked files\n"
        return "".join(f"# Left out for its size: {name!r}\n" for name in large) + text

    def _is_large(self, name: str) -> bool:
        path = self.root / name
        return path.is_file() and path.stat().st_size > _LARGEST_FILE

    def _new_files(self, names: list[str]) -> Iterator[str]:
        room = _LARGEST_PATCH
        for name in names:
            with suppress(OSError):
                if self._is_own_source(self.root / name) and not self._is_large(name):
                    text = (self.root / name).read_bytes().decode(errors="surrogateescape")
                    if (room := room - len(text)) < 0:
                        yield "# Left out for their size: further untracked files\n"
                        return
                    yield _as_new_file(name, text)

    def _is_own_source(self, path: Path) -> bool:
        """Leave out links, the runtime, and the files of runs and environments."""
        if path.is_symlink() or path.is_relative_to(SOURCE / "runtime"):
            return False
        folders = [it for it in path.parents if it.is_relative_to(self.root) and it != self.root]
        marks = ("summary.json", ".lock", "pyvenv.cfg")
        return not any((folder / mark).exists() for folder in folders for mark in marks)


def _as_new_file(name: str, text: str) -> str:
    lines = re.findall(r"[^\n]*\n|[^\n]+", text)
    hunk = "".join(difflib.unified_diff([], lines, "/dev/null", f"b/{name}\t"))
    unended = "\n\\ No newline at end of file\n" if lines and not text.endswith("\n") else ""
    return f"diff --git a/{name} b/{name}\nnew file mode 100644\n{hunk}{unended}"


def _without_named_secrets(patch: str) -> str:
    """Hide values such as that of `token: abc`. In Python code only a quoted text is a value."""

    def hidden(match: re.Match[str], in_code: bool) -> str:
        name, quote, value = match.groups()
        is_code = in_code and (not quote or len(value) < _SHORTEST_IN_CODE)
        if is_code or value in ("null", "true", "false") or value.isdecimal():
            return match[0]
        return match[0].removesuffix(value) + "[hidden]" if is_secret(name, value) else match[0]

    kept = []
    for file in re.split(r"(?m)^(?=diff --git )", patch):
        in_code = file.partition("\n")[0].endswith(".py")
        kept.append(_SETTING.sub(partial(hidden, in_code=in_code), file))
    return "".join(kept)
