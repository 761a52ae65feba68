"""The story of a config's run, from its plan to its test."""

from pathlib import Path
from typing import Any

import torch

from ..adapter.checkpointing.reading import weights_only
from ..adapter.checkpointing.resumable import check_resumable
from ..adapter.initial_weights import InitialWeights
from ..adapter.lent_mesh import lend_mesh
from ..adapter.process_setup import prepare_process
from ..adapter.read_files import read_files
from ..adapter.sharded_strategy import Sharding, release
from ..adapter.task import Task
from ..common.config.config import Config
from ..common.errors import Refusal
from ..common.planning.plan import Plan
from ..common.protocol.channel import ask
from ..common.protocol.messages import Finished, FitReturned, Opened, OpenRun
from ..common.storage.remote.store import is_url
from ..common.storage.run_folder import RunFolder
from ..common.storage.stored_run import find_run
from ..parallel import peers
from .config_task import build_task
from .planner import needs_mesh
from .rendezvous import export_ranks, open_run
from .targets import check_targets
from .trainer_factory import TrainerFactory
from .variation import Variation


def train(config: Config, checkpoint: Path | None, variation: Variation) -> None:
    read_files().begin()

    # 1. Plan. A further rank follows the first one's plan.
    check_targets(config)  # first, because importing the user's code may change the facts
    plan = Plan.current() or variation.with_working_link(variation.plan(config), config)
    given, config = config, variation.adapt(config)
    if plan.external:
        export_ranks()
    prepare_process(plan)

    # 2. Build the user's module and data.
    task = build_task(config)
    if plan.start_method == "fork" and torch.cuda.is_initialized():  # by one of their constructors
        plan = variation.plan(given)
        plan.export()
    trainers = TrainerFactory(config, plan, variation)

    # 3. Refuse whatever can be refused while that still leaves nothing behind.
    task.require_trainable(config.origins.label("model"))
    variation.after_building(given, trainers.sent_to_ranks(task))
    trainers.check(task)
    rows = (
        check_resumable(checkpoint, task.model, config.trainer, config.origins) if checkpoint else 0
    )
    if not checkpoint and (check := task.hook("check_new_run")):
        check()
    initial_weights = None if checkpoint else find_initial_weights(config, task)

    # 4. Have the supervisor make the folder and start the W&B run.
    read_files().report({"model": config.model, "data": config.data})
    opened = open_run(OpenRun(config, plan, rows))
    if lends := needs_mesh(given, opened):
        lend_mesh(task.model)

    # 5. Train. Lightning starts the other ranks here, unless a launcher has.
    trainer = trainers.for_training(task, opened, initial_weights)
    if plan.start_method == "fork" and trainer.loggers and variation.is_a_run:
        import wandb  # noqa: F401  # once here, rather than in rank 0 and again for the test
    start = opened.checkpoint
    trainer.fit(task.model, datamodule=task.data, ckpt_path=start, weights_only=weights_only(start))

    # 6. Test on one process, so that every sample counts exactly once, whatever the loader. Ranks
    # that hold only shards of the model all go through that one test together.
    is_first, strategy = trainer.is_global_zero, trainer.strategy
    together = (
        plan.ranks > 1 and isinstance(strategy, Sharding) and strategy.all_ranks_see(opened.folder)
    )
    if not together:
        _part()
    if (is_first or together) and variation.tests:
        if is_first:
            ask(FitReturned())
        if isinstance(strategy, Sharding):  # its wrappers belong to that Trainer
            release(trainer)
            task = Task(build_task(config).model, task.data)
            if lends:
                lend_mesh(task.model)
        test_chosen_checkpoint(task, trainers, opened, together)
        read_files().report()  # of the files that the test has written
    _part()
    if is_first or plan.external:
        ask(Finished())


def _part() -> None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        peers.total(0)  # no rank leaves while another needs it
        torch.distributed.destroy_process_group()


def find_initial_weights(config: Config, task: Task) -> Path | None:
    if (name := config.run.init_from) is None:
        if config.run.init_parts is not None:
            problem = (
                f"{config.origins.label('run.init_parts')} has nothing to take its parts from."
            )
            raise Refusal(problem, "run.init_from=RUN")
        return None
    path: Path | None = Path(name).expanduser()
    if is_url(name) and name.endswith(".ckpt"):
        url, inside, file = name.rpartition("/checkpoints/")
        path = find_run(url or name).path / f".{inside}{file}"
    elif name.lower().endswith((".safetensors", ".ckpt")) and not Path(name).expanduser().exists():
        raise Refusal(f"{config.origins.label('run.init_from')}: there is no file {name}.")
    if not (path and path.is_file()) and (path := find_run(name).chosen_checkpoint()) is None:
        raise Refusal(f"{config.origins.label('run.init_from')}: {name} has no checkpoint.")
    InitialWeights(path, config.run.init_parts).check(task.model)
    return path


def test_chosen_checkpoint(
    task: Task, trainers: TrainerFactory, opened: Opened, together: bool
) -> None:
    """Test the chosen checkpoint. A classifier without a test is validated, for the report."""
    folder = RunFolder(opened.folder)
    # A checkpoint that this launch wrote can be trusted, whatever it holds.
    safely = opened.resumed and weights_only(folder.chosen_checkpoint())
    options: dict[str, Any] = {"weights_only": safely, "verbose": False}
    options |= {"datamodule": task.data, "ckpt_path": folder.chosen_checkpoint()}
    if task.has_stage("test") and trainers.for_testing(opened, together).test(
        task.model, **options
    ):
        return
    if task.has_stage("validation") and task.class_names() is not None:
        trainers.for_testing(opened, together, recorded=False).validate(task.model, **options)
