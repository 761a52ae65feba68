"""The rehearsal of what Windows and macOS do: pickle whatever goes to a rank or a loader worker."""

import pickle
import sys
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from types import FunctionType
from typing import Any, BinaryIO

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from ...adapter.compat.loaders import keep_errors_whole
from ...adapter.compat.strategies import on_each_loader
from ...adapter.loaders.workers import has_planned_workers
from ...adapter.safeguards import boundary, heartbeat
from ...adapter.supervised_trainer import send_failure
from ...common.config.config import Config
from ...common.planning.facts import this_system
from ...common.protocol.channel import ask
from ...common.protocol.messages import Finished
from ...common.user_code import defined_at
from ...entries.planner import request_of
from .findings import Finding, Verdict
from .scripts import NO_GUARD, Program
from .stage import Stage
from .take import Observer, Record, Take, observe

_SPAWNING = "on Windows and macOS"
_MOST_BYTES = 2**28


@dataclass(frozen=True)
class Unsendable:
    finding: Finding


@dataclass(frozen=True)
class Asked:
    strategy: str  # of the config, or of the script's Trainer


@dataclass(frozen=True)
class Parcel:
    """A loader's parts in a file, or why they are in none."""

    dataset: str
    path: Path | None
    obstacle: str = ""


def rehearse(stage: Stage, first: Record, on_device: Record) -> Verdict:
    verdict = Verdict("as Windows and macOS start processes")
    verdict.add(*(it.finding for it in first.all(Unsendable) + on_device.all(Unsendable)))
    verdict.add(*first.safeguards("on Linux, where loader workers fork", "shared file"))
    parcels, program = first.all(Parcel), first.last(Program)
    for parcel in (it for it in parcels if it.path is None):
        verdict.unchecked.append(f"{parcel.dataset} in a new process: {parcel.obstacle}.")
    sent = [it for it in parcels if it.path] or ([Parcel("The script", None)] if program else [])
    for parcel in () if first.crash else sent:
        receive = partial(_receive, parcel.path, program, stage.regulars, stage.scratch)
        fix = (
            "keeping in the dataset itself all that it needs. A new process imports your files "
            "again, so it lacks the globals and class attributes that were set later"
        )
        if finding := stage.run([receive], Take()).crash_finding(_SPAWNING, fix):
            message = f"{parcel.dataset} fails in a new loader worker. {finding.message}"
            verdict.add(
                finding if finding.message == NO_GUARD else replace(finding, message=message)
            )
    if first.crash:
        verdict.skipped = "the task stops on one process too."
    return verdict


class Sender(Observer):
    """Looks at what would be sent. With a folder, it also packs each loader's parts there."""

    def __init__(self, folder: Path | None) -> None:
        self._folder, self._is_a_script = folder, False
        self._to_pack: dict[tuple[type, str], DataLoader[Any]] = {}

    def after_building(self, config: Config, sent: dict[str, Any]) -> None:
        strategy, self._is_a_script = request_of(config).strategy, bool(config.script)
        observe(Asked(strategy))
        if not (spawns := strategy.startswith(("hogwild", "ddp_spawn"))):
            sent = {name: it for name, it in sent.items() if not name.endswith("_dataloaders")}
        elif config.script:
            observe(Program())
        fails = f"under ddp_spawn, and under hogwild {_SPAWNING} or with a GPU"
        for value, finding in _obstacles(sent, "another rank", fails):
            # Without a strategy in the config, any may be chosen. But a library can't be mended.
            open_choice = strategy == "auto" and not _is_a_librarys(value)
            if config.script and not spawns and isinstance(value, Tensor):
                continue  # a script may well move its module before its own strategy does
            if not open_choice and not spawns:
                finding = replace(finding, severity="warning")
            observe(Unsendable(finding))

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        on_each_loader(trainer.strategy, self._look_at)

    def _look_at(self, loader: object) -> object:
        if not isinstance(loader, DataLoader) or not loader.num_workers:
            return loader
        if self._is_a_script:
            observe(Program())
        parts = boundary.workers_parts(loader)
        found = [
            it for _, it in _obstacles(parts, "a loader worker", f"{_SPAWNING}, or with a GPU")
        ]
        named = loader.multiprocessing_context and not has_planned_workers(loader)
        if named and (method := boundary.start_method_of(loader)) != "spawn":
            where = defined_at((self.task.data or self.task.model).train_dataloader) or "data"
            problem = f"A DataLoader starts its workers by {method}, which Windows does not have."
            fix = "leaving out multiprocessing_context, so that the plan chooses it"
            found.append(Finding("error", problem, where, fix, "on Windows"))
        for finding in found:
            observe(Unsendable(finding))
        key = type(loader.dataset), getattr(loader.collate_fn, "__qualname__", "")
        if self._folder and not found and key not in self._to_pack and _holds_users_code(parts):
            self._to_pack[key] = loader
        return loader

    def after_train_end(self) -> None:
        """Pack only now, because asking for a batch's indices moves the user's sampler on."""
        for number, loader in enumerate(self._to_pack.values()):
            assert self._folder
            observe(_pack(loader, self._folder / f"parcel-{number}"))


def _pack(loader: DataLoader[Any], path: Path) -> Parcel:
    arguments, name = boundary.workers_parts(loader), type(loader.dataset).__name__
    if isinstance(loader.dataset, IterableDataset):
        arguments["batch_size"] = loader.batch_size
    elif loader.batch_sampler is None:
        arguments |= {"batch_size": None, "sampler": [*islice(loader.sampler, 1)]}
    else:
        arguments["batch_sampler"] = [*islice(loader.batch_sampler, 1)]
    try:
        with path.open("wb") as file:
            pickle.dump(sys.path, file)
            pickle.dump(arguments, _Limited(file), pickle.HIGHEST_PROTOCOL)
    except Exception as error:  # such as for a shared value, which only a real start can send
        return Parcel(name, None, str(error))
    return Parcel(name, path)


def _obstacles(objects: dict[str, Any], to: str, fails: str) -> Iterable[tuple[object, Finding]]:
    """Yield what can't be sent. Of tensors on a device, only the first is named."""
    tensors = 0
    for path, value, refusal in islice(
        boundary.obstacles(boundary.walk(objects), "spawn", to), 1000
    ):
        tensors += isinstance(value, Tensor)
        if tensors <= 1 or not isinstance(value, Tensor):
            where = defined_at(value) if isinstance(value, FunctionType | type) else None
            yield value, Finding("error", refusal.problem, where or path, refusal.fix or "", fails)


def _is_a_librarys(value: object) -> bool:
    if isinstance(value, FunctionType | type):
        return not defined_at(value)
    return isinstance(value, Tensor) or type(value).__module__.startswith("torch.")


def _holds_users_code(parts: dict[str, Any]) -> bool:
    found = {it for _, it, _ in boundary.walk(parts) if isinstance(it, FunctionType | type)}
    return any(map(defined_at, found))


class _Limited:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def write(self, data: bytes) -> int:
        if self._file.tell() + memoryview(data).nbytes > _MOST_BYTES:
            raise OverflowError(f"it holds more than {_MOST_BYTES // 2**20} MB")
        return self._file.write(data)


def _receive(
    parcel: Path | None, program: Program | None, regulars: list[Observer], scratch: Path
) -> int:
    """Fetch a batch in a process that, like a spawned one, has only what was sent to it."""
    heartbeat.current().begin()
    keep_errors_whole()
    try:
        if program:
            for observer in regulars:
                observer.before_import()
            program.import_as_a_worker(scratch)
        if parcel:
            with parcel.open("rb") as file:
                sys.path[:] = pickle.load(file)
                arguments = pickle.load(file)
            method = "fork" if this_system() in ("linux", "wsl") else "spawn"
            next(iter(DataLoader(num_workers=1, multiprocessing_context=method, **arguments)), None)
    except Exception as error:
        send_failure(error, "")
    ask(Finished())
    return 0
