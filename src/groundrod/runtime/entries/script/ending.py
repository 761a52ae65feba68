"""Judge how a script has ended."""

from collections.abc import Sequence
from dataclasses import dataclass

from lightning.pytorch import Trainer

from ...adapter.supervised_trainer import send_failure
from ...common.protocol.channel import ask
from ...common.protocol.messages import Blame, Failed
from . import program


@dataclass(frozen=True)
class Ending:
    status: int
    error: Exception | None
    trainer: Trainer | None  # whose fit has raised
    begun: int  # fits
    returned: int

    def report_failure(self, script: Sequence[str], rank: int) -> bool:
        """Tell the supervisor if it is one. No further rank should come to the script's end."""
        who = program.name_of(script) + (f" on rank {rank}" if rank else "")
        if self.error:
            send_failure(self.error, who, self.trainer)
        elif self.status or rank or (self.begun and not self.returned):
            problem = f"{who} exited with status {self.status} {self._moment(rank)}."
            if rank:
                problem += " It finds the files that rank 0 has made. Under "
                problem += "trainer.strategy=ddp_spawn, the script runs only once."
            ask(Failed(problem, Blame.CAUSE, exit_code=self.status or 1))
        elif not self.begun:
            send_failure(program.never_fits(script), who)
        else:
            return False
        return True

    def _moment(self, rank: int) -> str:
        if rank:
            return "before it came to rank 0's fit"
        if self.returned:
            return "after its fit"
        return "during its fit" if self.begun else "before it called fit()"
