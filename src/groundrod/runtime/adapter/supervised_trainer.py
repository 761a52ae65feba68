"""A Trainer whose ranks have a heartbeat, and send their errors to the supervisor."""

import traceback
from contextlib import nullcontext
from pathlib import Path
from typing import Any, cast

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.loggers import Logger
from torch.multiprocessing import ProcessExitedException

from ..common.config import trust
from ..common.config.secrets import mask_variables
from ..common.errors import Refusal, portable
from ..common.protocol.channel import ask
from ..common.protocol.messages import Blame, Failed, Mismatched
from ..parallel import peers
from .checkpointing.background import writer
from .checkpointing.files import AtomicCheckpointIO
from .checkpointing.own_checkpoint import OwnCheckpoint
from .checkpointing.reading import holds_objects
from .checkpointing.users_files import UsersFiles
from .compat.annotations import settle_annotations
from .compat.stacks import is_lost_peer, is_mismatch
from .compat.trainer import ObservedTrainer
from .error_report import describe, outline
from .loaders.own_files import reopen_inherited
from .logger import NumbersLogger
from .progress import Progress
from .read_files import read_files
from .safeguards import heartbeat
from .safeguards.waiting import waiting_place
from .sharded_strategy import Sharding


class SupervisedTrainer(ObservedTrainer):
    """It is mixed into a Trainer that has been built, so it has no constructor of its own."""

    users_files: UsersFiles
    forks: bool  # its ranks
    notes_files: bool  # whether what the ranks read as they set up are the run's inputs
    sends_errors: bool  # or else leaves them to a script, which may catch them

    def save_checkpoint(self, filepath: str | Path, *args: Any, **kwargs: Any) -> None:
        path = self.users_files.place(filepath, self.is_global_zero)
        strategy, folder = self.strategy, self.users_files.folder
        in_shards = isinstance(strategy, Sharding) and folder.owns(Path(path))
        with cast(Sharding, strategy).saving_in_shards(folder.path) if in_shards else nullcontext():
            super().save_checkpoint(path, *args, **kwargs)
        by_users_plugin = not isinstance(self.strategy.checkpoint_io, AtomicCheckpointIO)
        if self.is_global_zero and by_users_plugin and holds_objects(Path(path)):
            trust.remember_file(Path(path))

    @property
    def checkpoint_callbacks(self) -> list[Checkpoint]:
        """The user's come first, even those from `configure_callbacks`."""
        return sorted(super().checkpoint_callbacks, key=lambda it: isinstance(it, OwnCheckpoint))

    @property
    def logger(self) -> Logger | None:
        """A script that has asked for no logger sees none."""
        return next((it for it in self.loggers if not isinstance(it, NumbersLogger)), None)

    @logger.setter
    def logger(self, logger: Logger | None) -> None:
        ours = [it for it in self.loggers if isinstance(it, NumbersLogger)]
        self.loggers = [logger, *ours] if logger else [*ours]

    @property
    def progress_bar_callback(self) -> ProgressBar | None:
        bars = (each for each in vars(self)["callbacks"] if isinstance(each, ProgressBar))
        return min(bars, key=lambda each: isinstance(each, Progress), default=None)

    def on_rank_start(self) -> None:
        heartbeat.current().begin()
        if self.forks and self.world_size > 1:
            reopen_inherited({"model": self.lightning_module, "data": vars(self)["datamodule"]})
        if self.notes_files:
            read_files().begin()
        mask_variables()
        settle_annotations(type(self.lightning_module))  # a spawned rank has imported it anew

    def on_rank_error(self, error: Exception) -> None:
        if self.sends_errors:
            send_failure(error, f"rank {self.global_rank}", self)
        writer().wait()

    def on_rank_end(self) -> None:
        heartbeat.current().end()


def send_failure(error: Exception, who: str, trainer: Trainer | None = None) -> None:
    if isinstance(error, Refusal):
        ask(Failed(portable(error), Blame.REFUSAL, outline(error, trainer)))
    elif isinstance(error, ProcessExitedException):
        cause = error.signal_name or f"exit status {error.exit_code}"
        ask(Failed(f"rank {error.error_index} ended with {cause}.", Blame.CAUSE))
    elif isinstance(error, peers.OutOfStep) or is_mismatch(error):
        place = waiting_place(traceback.extract_tb(error.__traceback__))
        ask(Mismatched(heartbeat.current().rank, place))
    else:
        blame = Blame.ECHO if is_lost_peer(error) else Blame.CAUSE
        ask(Failed(describe(error, who, trainer), blame, outline(error, trainer)))
        if blame is Blame.ECHO:  # so that it isn't taken for the one that has died
            heartbeat.current().end()
