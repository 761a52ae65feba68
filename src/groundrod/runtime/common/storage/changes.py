"""Say what has changed since a run read its code and data, or go back to the run's own code."""

from pathlib import Path

from ..config import trust
from ..config.config import Config
from ..errors import Refusal, first_few
from ..project import short_path
from .code_copy import Module, unpacked
from .inputs import changed, locate
from .run_folder import RunFolder

_MOST_NAMED = 8


def note_of_changes(folder: RunFolder, config: Config, command: str) -> str | None:
    summary, folders = folder.read_summary(), _folders(config)
    names = [it for it in changed(summary.inputs, folders) if locate(it, folders)]
    names = [it for it in names if not (config.source.saved_code and it.endswith(".py"))]
    if not names:
        return None
    listed, verb = first_few(names, _MOST_NAMED), "has" if len(names) == 1 else "have"
    note = f"note: {listed} {verb} changed since {short_path(folder.path)} last trained."
    if summary.code and any(it.endswith(".py") for it in names):
        way = "saved_code=True" if command == "load" else "--saved-code"
        note += f"\n  The current code is used. For the run's own, in its {summary.code}, give "
        note += f"{command} {way}."
    return note


def saved_code(config: Config) -> dict[str, Module]:
    """Return the modules that the command is to take from the run's copy, if any."""
    if not config.source.saved_code:
        return {}
    folder, folders = RunFolder(config.source.path.parent), _folders(config)
    summary, name = folder.read_summary(), short_path(folder.path)
    if not summary.code:
        fix = f"the commit {summary.git.commit[:8]}" if summary.git else None
        raise Refusal(f"{name} has no copy of its code.", fix)
    archive = folder.path / Path(summary.code).name
    if not trust.may_run(archive):
        problem = f"{name} was not made by this copy of the project, so its code is a stranger's."
        raise Refusal(problem, "--trust as well, if you trust whoever made it")
    modules = unpacked(archive)
    kept = {it.file for it in modules.values()}
    others = {k: it for k, it in summary.inputs.items() if k.endswith(".py") and k not in kept}
    if lost := changed(others, folders):
        problem = f"{lost[0]} has changed, and {name} has no copy. It may hold a secret, or it "
        problem += "is loaded by its path."
        raise Refusal(problem, "putting that file back as it was")
    return {
        module: Module(str(locate(file, folders) or Path(file).absolute()), source)
        for module, (file, source) in modules.items()
    }


def _folders(config: Config) -> list[Path]:
    return [it for own in config.source.modules for it in (own, own.parent)]
