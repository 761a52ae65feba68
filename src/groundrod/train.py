"""The one path of a run: config -> plan -> Trainer -> run folder.

The supervisor runs this module in a process of its own. Under `ddp`, Lightning runs it again for
each further rank.
"""

import os
import signal
import sys

import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden

from .runtime import assembly
from .runtime.config.layers import Config
from .runtime.config.targets import check_targets, import_class, instantiate
from .runtime.parallel.ranks import prepare_process
from .runtime.planning.facts import Facts, gather
from .runtime.planning.links import with_working_link
from .runtime.planning.plan import Plan, Request
from .runtime.planning.rules import make_plan
from .runtime.runs import link
from .runtime.runs.checkpoints import check_resumable
from .runtime.runs.folder import RunFolder
from .runtime.runs.reporting import report_failure


def request_of(config: Config) -> Request:
    data = config.values["data"]
    data_class = import_class(config, "data", data["_target_"]) if data else None
    in_memory = getattr(data_class, "in_memory", False) is True
    return Request.of(config.values, config.arguments, in_memory)


def check_and_plan(config: Config, facts: Facts | None = None) -> Plan:
    check_targets(config)  # first, because importing the user's code may change the facts
    return make_plan(facts or gather(), request_of(config))


def train(config: Config) -> None:
    if plan := Plan.current():  # a further rank follows the first one's plan
        check_targets(config)
    else:
        plan = with_working_link(check_and_plan(config), request_of(config))
    prepare_process(plan, config.values["run"]["seed"])
    model = instantiate(config, "model", config.values["model"])
    data = instantiate(config, "data", config.values["data"] or None)
    if plan.start_method == "fork" and torch.cuda.is_initialized():  # by one of those constructors
        plan = check_and_plan(config)
        plan.export()
    builder = assembly.TrainerBuilder(config, plan)
    builder.check(model, data)
    start = RunFolder(config.path.parent).last_checkpoint if config.stored else None
    epochs_done = check_resumable(start, model, config) if start else None

    # Up to here a refusal leaves nothing behind. Now the supervisor opens the run.
    opened: link.Opened = link.ask("open", config.values, plan, epochs_done)
    os.environ.update(opened.environment)
    trainer = builder.for_training(opened)
    trainer.fit(model, datamodule=data, ckpt_path=start, weights_only=True)

    if torch.distributed.is_available() and torch.distributed.is_initialized():
        trainer.strategy.barrier()
        torch.distributed.destroy_process_group()
    if trainer.is_global_zero:
        test(builder.for_testing(opened), model, data, RunFolder(opened.folder))
        link.ask("done")


def has_test(model: LightningModule, data: LightningDataModule | None) -> bool:
    return is_overridden("test_step", model) and is_overridden("test_dataloader", data or model)


def test(
    trainer: Trainer, model: LightningModule, data: LightningDataModule | None, folder: RunFolder
) -> None:
    """On one process, so that every sample counts exactly once, whatever the loader."""
    if has_test(model, data):
        # This run wrote the checkpoint a moment ago, so whatever it holds can be trusted.
        checkpoint = folder.chosen_checkpoint()
        trainer.test(
            model, datamodule=data, ckpt_path=checkpoint, weights_only=False, verbose=False
        )


def main() -> int:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the supervisor's to handle
    try:
        train(link.ask("config"))
    except Exception as error:
        report_failure(error)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
