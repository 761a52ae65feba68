"""The one path of a run: config -> plan -> Trainer -> run folder.

It runs in a process of its own, below the supervisor. Under `ddp`, Lightning runs it again for each
further rank.
"""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden

from .runtime import assembly, hooks
from .runtime.config.layers import Config
from .runtime.config.targets import check_targets, import_class, instantiate
from .runtime.errors import Refusal
from .runtime.parallel.joining import join, speak_torchrun
from .runtime.parallel.ranks import prepare_process
from .runtime.planning.facts import Facts, gather
from .runtime.planning.links import with_working_link
from .runtime.planning.plan import SHARDED, Plan, Request
from .runtime.planning.rules import make_plan
from .runtime.runs import link, pulse
from .runtime.runs.checkpoints import match_keys, read_checkpoint, require_fit
from .runtime.runs.folder import RunFolder
from .runtime.runs.reporting import report_failure
from .runtime.runs.resuming import check_resumable


def request_of(config: Config) -> Request:
    data = config.values["data"]
    data_class = import_class(config, "data", data["_target_"]) if data else None
    in_memory = getattr(data_class, "in_memory", False) is True
    return Request.of(config.values, config.arguments, in_memory)


def check_and_plan(config: Config, facts: Facts | None = None) -> Plan:
    check_targets(config)  # first, because importing the user's code may change the facts
    facts, cpus = facts or gather(), config.values["run"]["cpus"]
    if cpus != "auto":
        facts = replace(facts, cpus=min(cpus, facts.cpus))
    return make_plan(facts, request_of(config))


def build(config: Config) -> tuple[LightningModule, LightningDataModule | None]:
    model: LightningModule = instantiate(config, "model", config.values["model"])
    model.register_load_state_dict_pre_hook(match_keys)
    return model, instantiate(config, "data", config.values["data"] or None)


def train(config: Config, checkpoint: Path | None) -> None:
    if plan := Plan.current():  # a further rank follows the first one's plan
        check_targets(config)
    else:
        plan = with_working_link(check_and_plan(config), request_of(config))
    if plan.start_method == "srun":
        speak_torchrun()
    prepare_process(plan, config.values["run"]["seed"])
    model, data = build(config)
    if plan.start_method == "fork" and torch.cuda.is_initialized():  # by one of those constructors
        plan = check_and_plan(config)
        plan.export()
    builder = assembly.TrainerBuilder(config, plan)
    builder.check(model, data)
    rows = check_resumable(checkpoint, model, config) if checkpoint else 0
    initial_weights = None if checkpoint else find_initial_weights(config, model)

    # Up to here a refusal leaves nothing behind. Now the supervisor opens the run.
    follower = plan.external and pulse.current().beat.rank > 0
    if follower:
        opened: link.Opened = join(plan, None)
    else:
        opened = link.ask("open", config.values, plan, rows)
        os.environ.update(opened.environment)
        if plan.external:
            join(plan, opened)
    if plan.external:
        link.tell("joined", opened)
    trainer = builder.for_training(opened, initial_weights)
    if plan.start_method == "fork" and trainer.loggers:
        import wandb  # noqa: F401  # once here, rather than in rank 0 and again for the test
    trainer.fit(model, datamodule=data, ckpt_path=opened.checkpoint, weights_only=True)

    if torch.distributed.is_available() and torch.distributed.is_initialized():
        trainer.strategy.barrier()
        torch.distributed.destroy_process_group()
    if trainer.is_global_zero:
        link.tell("started")  # in case there was nothing left to train
        if plan.strategy.startswith(SHARDED):  # this process holds only a shard
            model = build(config)[0]
        test(builder, model, data, opened)
    if trainer.is_global_zero or plan.external:
        link.ask("done")


def find_initial_weights(config: Config, model: LightningModule) -> Path | None:
    if (name := config.values["run"]["init_from"]) is None:
        return None
    path: Path | None = Path(name).expanduser()
    if not (path and path.is_file()) and (path := RunFolder.find(name).chosen_checkpoint()) is None:
        raise Refusal(f"{config.label('run.init_from')}: {name} has no checkpoint.")
    require_fit(model, read_checkpoint(path), path)
    return path


def has_stage(stage: str, model: LightningModule, data: LightningDataModule | None) -> bool:
    loader = "test_dataloader" if stage == "test" else "val_dataloader"
    return is_overridden(f"{stage}_step", model) and is_overridden(loader, data or model)


def test(
    builder: assembly.TrainerBuilder,
    model: LightningModule,
    data: LightningDataModule | None,
    opened: link.Opened,
) -> None:
    """On one process, so that every sample counts exactly once, whatever the loader."""
    folder = RunFolder(opened.folder)
    # A checkpoint that this launch wrote can be trusted, whatever it holds.
    options: dict[str, Any] = {"weights_only": opened.resumed, "verbose": False}
    options |= {"datamodule": data, "ckpt_path": folder.chosen_checkpoint()}
    if has_stage("test", model, data) and builder.for_testing(opened).test(model, **options):
        return
    if has_stage("validation", model, data) and hooks.class_names(data, model) is not None:
        builder.for_review(folder).validate(model, **options)  # for the report


def main() -> int:
    pulse.current().begin()
    try:
        train(*link.ask("config"))
    except Exception as error:
        report_failure(error)
        return 1
    return 0
