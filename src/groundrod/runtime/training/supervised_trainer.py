"""A Trainer whose ranks have a heartbeat, and send their errors to the supervisor."""

import traceback

from lightning.pytorch import Trainer
from torch.multiprocessing import ProcessExitedException

from ..compat.stacks import is_lost_peer, is_mismatch
from ..compat.trainer import ObservedTrainer
from ..errors import Refusal, portable
from ..protocol.channel import ask
from ..protocol.messages import Blame, Failed, Mismatched
from ..safeguards import heartbeat, peers
from .error_report import describe


class SupervisedTrainer(ObservedTrainer):
    def on_rank_start(self) -> None:
        heartbeat.current().begin()

    def on_rank_error(self, error: Exception) -> None:
        send_failure(error, f"rank {self.global_rank}", self)

    def on_rank_end(self) -> None:
        heartbeat.current().end()


def send_failure(error: Exception, who: str, trainer: Trainer | None = None) -> None:
    if isinstance(error, Refusal):
        ask(Failed(portable(error), Blame.REFUSAL))
    elif isinstance(error, ProcessExitedException):
        cause = error.signal_name or f"exit status {error.exit_code}"
        ask(Failed(f"rank {error.error_index} ended with {cause}.", Blame.CAUSE))
    elif isinstance(error, peers.OutOfStep) or is_mismatch(error):
        place = heartbeat.waiting_place(traceback.extract_tb(error.__traceback__))
        ask(Mismatched(heartbeat.current().rank, place))
    else:
        blame = Blame.ECHO if is_lost_peer(error) else Blame.CAUSE
        ask(Failed(describe(error, who, trainer), blame))
