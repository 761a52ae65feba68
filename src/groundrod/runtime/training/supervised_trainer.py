"""A Trainer whose ranks have a heartbeat, and send their errors to the supervisor."""

import traceback

from torch.multiprocessing import ProcessExitedException

from ..compat.stacks import is_lost_peer
from ..compat.trainer import ObservedTrainer
from ..errors import Refusal, portable
from ..protocol.channel import ask
from ..protocol.messages import Blame, Failed
from ..safeguards import heartbeat


class SupervisedTrainer(ObservedTrainer):
    def on_rank_start(self) -> None:
        heartbeat.current().begin()

    def on_rank_error(self, error: Exception) -> None:
        send_failure(error, f"rank {self.global_rank}")

    def on_rank_end(self) -> None:
        heartbeat.current().end()


def send_failure(error: Exception, who: str) -> None:
    if isinstance(error, Refusal):
        ask(Failed(portable(error), Blame.REFUSAL))
    elif isinstance(error, ProcessExitedException):
        cause = error.signal_name or f"exit status {error.exit_code}"
        ask(Failed(f"rank {error.error_index} ended with {cause}.", Blame.CAUSE))
    else:
        trace = "".join(traceback.format_exception(error)).rstrip()
        ask(Failed(f"{who} failed.\n{trace}", Blame.ECHO if is_lost_peer(error) else Blame.CAUSE))
