"""A take in one of its processes: a run, with the departures that make it short and harmless."""

import threading
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_only

from ...adapter.checkpointing.users_files import UsersFiles
from ...adapter.compat.trainer import callbacks_of, set_callbacks
from ...adapter.safeguards import heartbeat
from ...adapter.settings import Settings
from ...adapter.supervised_trainer import send_failure
from ...common.config import trust
from ...common.config.config import Config
from ...common.errors import Refusal
from ...common.planning.facts import Facts
from ...common.planning.plan import Plan
from ...common.planning.rules import make_plan
from ...common.protocol.channel import ask
from ...common.protocol.messages import Finished
from ...common.storage.run_folder import RunFolder
from ...entries.containment import ContainedFiles
from ...entries.machine import gather_facts
from ...entries.planner import check_and_plan, request_of
from ...entries.run import run_job
from ...entries.variation import Variation
from ...parallel.rounds import Step
from ...supervisor.allocator import keep_freed_memory
from .containment import Containment
from .shortening import Shortener, shortened
from .take import Take, observe


def perform(take: Take, rank: int) -> int:
    rank_zero_only.rank = rank  # type: ignore[attr-defined]  # Lightning reads it as it is imported
    try:
        with trust.consenting(True) if take.checkpoint else nullcontext():  # an earlier take's
            run_job(_Variation(take))
    except SystemExit as error:
        send_failure(RuntimeError(f"sys.exit({error})").with_traceback(error.__traceback__), "")
    threading.Event().wait()  # until the stage ends it
    return 0


def tell_plan(config: Config) -> int:
    heartbeat.current().begin()
    try:
        observe(check_and_plan(config))
    except Exception as error:
        send_failure(error, "")
    ask(Finished())
    return 0


class _Variation(Variation):
    is_a_run = False

    def __init__(self, take: Take) -> None:
        self._take, self.tests = take, take.tests
        cutter = Containment() if take.full_size else Shortener()
        self._observers = [cutter, *take.observers]  # a later one sees a loader sooner

    def before_import(self) -> None:
        if self._take.full_size:
            keep_freed_memory()
        else:
            torch.compiler.set_stance("force_eager")  # compiling would take minutes
        for observer in self._observers:
            observer.before_import()

    def plan(self, config: Config, facts: Facts | None = None) -> Plan:
        return super().plan(config, facts) if self._take.full_size else _plan(config, self._take)

    def with_working_link(self, plan: Plan, config: Config) -> Plan:
        return plan

    def adapt(self, config: Config) -> Config:
        return config if self._take.full_size else shortened(config, self._take)

    def after_building(self, config: Config, sent: dict[str, Any]) -> None:
        for observer in self._observers:
            observer.after_building(config, sent)

    def settings(self, settings: Settings) -> Settings:
        stands_in = self._take.paired and self._take.ranks == 1
        return replace(settings, step=Step(2, 2, 1)) if stands_in else settings

    def files(self, folder: RunFolder) -> UsersFiles:
        return ContainedFiles(folder)

    def after_attaching(self, trainer: Trainer) -> None:
        set_callbacks(trainer, [*callbacks_of(trainer), *self._observers])
        for observer in self._observers:
            observer.attach(trainer)


def _plan(config: Config, take: Take) -> Plan:
    """Plan the take for this machine, whatever the config asks for on another."""
    request = request_of(config)
    nodes, gpus = request.num_nodes or 1, max(8, request.devices or 0, *request.gpu_ids or ()) + 1
    ample = Facts("linux", 8 * gpus, gpus, memory=2**42)
    if request.accelerator == "mps":
        ample = Facts("macos", 8, 1)
    try:
        elsewhere = make_plan(ample, request)
    except Refusal:
        if nodes == 1:  # no machine could run it
            raise
        elsewhere = make_plan(ample, replace(request, num_nodes=1))

    strategy = "hogwild" if take.hogwild else "ddp" if take.ranks > 1 else "single"
    here = replace(request, strategy=strategy, devices=take.ranks, gpu_ids=None, num_nodes=1)
    here = replace(here, accelerator="gpu" if take.on_gpu else "cpu", start_method="auto")
    here = replace(here, num_workers=min(elsewhere.num_workers, 1), replicas="auto", backend=None)
    facts = gather_facts()
    # Half the CPUs, as threads that must share a core with other programs are very slow.
    threads = facts.cpus // 2 // (2 if take.paired else take.ranks)  # which decide the rounding
    return make_plan(facts, replace(here, threads=max(1, threads)))
