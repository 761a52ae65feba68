"""The job: a process below the supervisor, which trains a config or runs a script.

Under `ddp`, Lightning starts it again for each further rank. torchrun and srun start a supervisor
and a job for every rank.
"""

import os

from ..adapter.compat.spawned import in_each_spawned_process
from ..adapter.safeguards import heartbeat
from ..adapter.supervised_trainer import send_failure
from ..common import frozen_code
from ..common.config.secrets import mask_variables
from ..common.protocol.channel import ask
from ..common.protocol.messages import GetAssignment
from .config_run import train
from .script.script_run import ScriptRun
from .variation import Variation


def run_job(variation: Variation | None = None) -> int:
    """Do the run that the supervisor assigns, and return this process's exit code."""
    variation = variation or Variation()
    heartbeat.current().begin()
    mask_variables()
    try:
        if os.environ.get(frozen_code.VARIABLE):
            frozen_code.apply()
            in_each_spawned_process(frozen_code.__name__, frozen_code.apply)
        assignment = ask(GetAssignment())
        variation.before_import()
        if assignment.config.script:
            return ScriptRun(assignment, variation).run()
        train(assignment.config, assignment.checkpoint, variation)
    except Exception as error:
        send_failure(error, "the run")
        return 1
    return 0
