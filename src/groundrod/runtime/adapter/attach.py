"""Give a Trainer, ours or the user's, the repairs, the safeguards and the run's files."""

from collections.abc import Sequence

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import Logger
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.plugins import TorchCheckpointIO

from ..common.protocol.messages import Opened
from ..common.storage.run_folder import RunFolder
from .carried_weights import CarriedWeights
from .checkpointing.best import BestCheckpoint
from .checkpointing.files import AtomicCheckpointIO
from .checkpointing.final import FinalCheckpoint
from .checkpointing.outside_files import OutsideFiles
from .checkpointing.periodic import PeriodicCheckpoint
from .checkpointing.reading import saved_step
from .checkpointing.resume import Resumer
from .checkpointing.users_files import UsersFiles
from .checkpointing.weights import resize_buffers
from .compat.alone import evaluate_as_equals
from .compat.launcher import load_ranks_weights_with
from .compat.patching import mix_into
from .compat.setup_hooks import SetupTrainer
from .compat.trainer import callbacks_of, set_callbacks
from .early_stop import EarlyStop
from .exact_sums import ExactSums
from .fusing import FusedOptimizers
from .helpers.callback import Helpers
from .helpers.team import Devices
from .initial_weights import InitialWeights
from .length import LengthCheck
from .loaders.callback import LoaderSetup
from .loaders.same_data import SameData
from .logger import HiddenHyperparameters, NumbersLogger, RunLogger
from .media.callback import MediaListener
from .memory_format import LAYOUTS
from .metric_pooling import MetricPooling
from .milestones import Milestones
from .monitor import MonitorCheck
from .one_model import OneModel
from .order import in_order
from .process_setup import RankSetup
from .profile import Profiling
from .progress import Progress
from .review import Reviewer
from .safeguards.alarm import Alarm
from .safeguards.callback import Safeguards
from .safeguards.cut_gradients import CutGradients
from .safeguards.heartbeat import Phases
from .safeguards.schedule_size import ScheduleSize
from .seeding import Seeds
from .settings import Settings
from .setup_draws import SetupDraws
from .state.callback import BatchState
from .state.held import Held
from .state.kept_ranks import KeptRanks
from .state.workers import WorkersState
from .steps import Steps
from .stop_requests import StopRequests
from .supervised_trainer import SupervisedTrainer
from .task import Task
from .throughput import Throughput
from .validation import Validation
from .validation_times import ValidationTimes


def attach(
    trainer: Trainer,
    task: Task,
    settings: Settings,
    opened: Opened,
    draws: SetupDraws,
    files: UsersFiles,
) -> None:
    """Call this just before `fit`."""
    run, plan, folder = settings.run, settings.plan, files.folder
    load_ranks_weights_with(resize_buffers)  # which training may have made larger
    saved = saved_step(opened.checkpoint) if opened.checkpoint else None
    steps = Steps(settings, saved, opened.first_ranks)
    loaders = steps.dealer = _loaders(settings, steps)
    times, alarm = ValidationTimes(settings), Alarm(run.checks)
    resumer = Resumer(settings, opened, loaders, steps, times, alarm)

    ours = [RankSetup(plan, run), steps, Seeds(run.seed, plan.strategy != "hogwild"), loaders]
    ours += [Milestones(), Safeguards(run.checks), resumer, times]
    ours += [LengthCheck(settings.origins), OutsideFiles(folder, keeps=bool(run.remote))]
    if settings.initial_weights and not opened.checkpoint:
        ours.append(InitialWeights(settings.initial_weights, run.init_parts))
    in_lockstep = plan.ranks > 1 and plan.strategy != "hogwild"
    state = (BatchState if in_lockstep else WorkersState)(steps, alarm, run.combine)
    ours.append(validation := Validation(loaders, settings, state))
    ours += [state] if plan.ranks > 1 else []
    if plan.start_method:
        ours.append(MetricPooling(plan.strategy != "hogwild", validation))
    if in_lockstep:
        ours += [OneModel(steps), CarriedWeights(steps)]
    if plan.strategy != "hogwild":
        ours.append(StopRequests())
    if run.checks != "off":
        ours += [ScheduleSize(steps, alarm)] if plan.strategy != "hogwild" else []
        ours += [SameData(alarm)] if plan.ranks > 1 else []
        ours += [CutGradients(alarm)] if in_lockstep else []
    if plan.ranks > 1 and run.exact_sums:
        ours.append(ExactSums())
    if plan.memory_format:
        ours.append(LAYOUTS[plan.memory_format]())
    if run.fused_optimizer:
        ours.append(FusedOptimizers(alarm))
    if run.monitor and run.checks != "off":
        ours.append(MonitorCheck(run.monitor, alarm))
    if not trainer.barebones:
        ours.append(Throughput())
    if opened.judged:
        ours.append(EarlyStop(folder.path, settings.saves))
    if settings.saves:
        ours.append(FinalCheckpoint(folder, bool(run.monitor), files))
        ours.append(PeriodicCheckpoint(folder, run, resumer, files))
    if settings.saves and run.monitor:
        ours.append(BestCheckpoint(folder, run.monitor, run.mode, alarm, files))
    _supervise(trainer, settings, files, ours, opened).setup_listener = draws


def attach_for_testing(
    trainer: Trainer,
    settings: Settings,
    opened: Opened | None,
    draws: SetupDraws,
    files: UsersFiles,
    devices: Devices,
) -> None:
    """For the test that follows a config's fit. Without `opened` it only gathers mistakes."""
    ours = [*_set_up(settings), *_helpers(devices), Reviewer(), *([Milestones()] if opened else [])]
    _supervise(trainer, settings, files, ours, opened).setup_listener = draws
    if trainer.world_size > 1:
        kept = KeptRanks(trainer, settings.origins)
        evaluate_as_equals(trainer, lambda: kept.among(Held(trainer, copies=False)))


def attach_for_a_scripts_test(
    trainer: Trainer, settings: Settings, opened: Opened, files: UsersFiles
) -> None:
    """Record its results. Its random numbers stay the script's, which may call it many times."""
    _supervise(trainer, settings, files, [], opened)


def attach_without_a_supervisor(
    trainer: Trainer, settings: Settings, folder: RunFolder, devices: Devices
) -> None:
    """For the commands that use a trained run."""
    _add(trainer, settings, folder, [*_set_up(settings), *_helpers(devices)])
    draws = SetupDraws(settings.run.seed, folder.random, trained=True)
    mix_into(trainer, SetupTrainer).setup_listener = draws


def _set_up(settings: Settings) -> list[Callback]:
    run = settings.run
    return [RankSetup(settings.plan, run), Seeds(run.seed), _loaders(settings)]


def _helpers(devices: Devices) -> list[Callback]:
    return [Helpers(devices)] if devices.further else []


def _loaders(settings: Settings, steps: Steps | None = None) -> LoaderSetup:
    run, plan = settings.run, settings.plan
    return LoaderSetup(
        run.seed,
        split=settings.splits_data,
        even_training=plan.strategy != "hogwild",
        workers=None if run.workers == "keep" else plan.num_workers,
        steps=steps,
    )


def _supervise(
    trainer: Trainer,
    settings: Settings,
    files: UsersFiles,
    ours: Sequence[Callback],
    opened: Opened | None,
) -> SupervisedTrainer:
    ours = [*ours, Phases(), HiddenHyperparameters(settings.secrets)]
    ours += [Profiling(), *([MediaListener()] if opened and settings.logs else [])]
    ours += [Progress()] if opened and settings.draws_bar else []
    _add(trainer, settings, files.folder, ours)
    if opened and settings.logs:
        trainer.loggers = _loggers(trainer, settings, opened)
    supervised = mix_into(trainer, SupervisedTrainer)
    supervised.users_files, supervised.forks = files, settings.plan.start_method == "fork"
    later = opened and opened.fit and (opened.fit.number > 1 or opened.over)  # it reads outputs
    supervised.notes_files = not later and any(isinstance(it, Milestones) for it in ours)
    supervised.sends_errors = not settings.in_a_script or trainer.world_size > 1
    return supervised


def _add(trainer: Trainer, settings: Settings, folder: RunFolder, ours: list[Callback]) -> None:
    set_callbacks(trainer, in_order(ours, callbacks_of(trainer)))
    if type(trainer.strategy.checkpoint_io) in (TorchCheckpointIO, AtomicCheckpointIO):
        trainer.strategy.checkpoint_io = AtomicCheckpointIO(folder, settings.secrets)


def _loggers(trainer: Trainer, settings: Settings, opened: Opened) -> list[Logger]:
    if settings.in_a_script:
        return [*trainer.loggers, NumbersLogger(trainer.default_root_dir)]
    if vars(trainer)["fast_dev_run"]:  # for which Lightning drops all loggers
        return [DummyLogger()]
    return [RunLogger(opened), *trainer.loggers]
