"""The order of a Trainer's callbacks. It is also the order in which they hear the loop events.

Lightning then moves its finders to the front, and all that are a `Checkpoint` to the end.
"""

from collections.abc import Iterable

from lightning.pytorch import Callback

from .carried_weights import CarriedWeights
from .checkpointing.best import BestCheckpoint
from .checkpointing.final import FinalCheckpoint
from .checkpointing.outside_files import OutsideFiles
from .checkpointing.periodic import PeriodicCheckpoint
from .checkpointing.resume import Resumer
from .early_stop import EarlyStop
from .exact_sums import ExactSums
from .fusing import FusedOptimizers
from .helpers.callback import Helpers
from .initial_weights import InitialWeights
from .length import LengthCheck
from .loaders.callback import LoaderSetup
from .loaders.same_data import SameData
from .logger import HiddenHyperparameters
from .media.callback import MediaListener
from .memory_format import ChannelsLast, StandardLayout
from .metric_pooling import MetricPooling
from .milestones import Milestones
from .monitor import MonitorCheck
from .one_model import OneModel
from .process_setup import RankSetup
from .profile import Profiling
from .progress import Progress
from .review import Reviewer
from .safeguards.callback import Safeguards
from .safeguards.cut_gradients import CutGradients
from .safeguards.heartbeat import Phases
from .safeguards.schedule_size import ScheduleSize
from .seeding import Seeds
from .state.callback import BatchState
from .state.workers import WorkersState
from .steps import Steps
from .stop_requests import StopRequests
from .throughput import Throughput
from .validation import Validation
from .validation_times import ValidationTimes

BEFORE_THE_USERS = (
    InitialWeights,
    RankSetup,  # makes the process group that the others use
    Steps,  # any other may read the Trainer's counts
    ValidationTimes,  # early stopping reads them as it is set up
    Seeds,  # every later hook draws from the stream that it has chosen
    LoaderSetup,
    OneModel,  # the user's callbacks read the merged statistics
    ExactSums,  # and the summed gradients
    BatchState,  # validation and the user's hooks read what it has combined
    WorkersState,
    CarriedWeights,
    StopRequests,
    CutGradients,  # before a hook fills in the missing ones
    SameData,
    Validation,  # it merges the metrics that are then computed
    MetricPooling,  # the user's callbacks read the pooled values
    Phases,
    Milestones,  # a resumed run's folder is open before the user's on_train_start logs
    HiddenHyperparameters,
    MediaListener,  # the user's setup() may log
    Profiling,
)
AFTER_THE_USERS = (
    Progress,
    Safeguards,  # judge what the user's hooks have left
    Resumer,  # undoes what their repeated on_train_epoch_start has changed
    OutsideFiles,  # finds the checkpoint as that has migrated it
    LengthCheck,
    ScheduleSize,
    StandardLayout,
    ChannelsLast,
    FusedOptimizers,
    MonitorCheck,
    Throughput,
    Reviewer,
    Helpers,  # they get the module as the user's hooks have prepared it
    EarlyStop,  # its request to stop must come before the save that answers it
    FinalCheckpoint,
    BestCheckpoint,
    PeriodicCheckpoint,  # last.ckpt holds the state of all others, after they have saved
)


def in_order(ours: Iterable[Callback], users: Iterable[Callback]) -> list[Callback]:
    order = (*BEFORE_THE_USERS, *AFTER_THE_USERS)
    ranked = sorted(ours, key=lambda it: order.index(type(it)))
    first = sum(type(it) in BEFORE_THE_USERS for it in ranked)
    return [*ranked[:first], *users, *ranked[first:]]
