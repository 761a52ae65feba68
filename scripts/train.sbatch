#!/bin/bash
# From the project's folder, after `make install`:
#   sbatch --nodes=2 --ntasks-per-node=4 --gpus-per-node=4 scripts/train.sbatch CONFIG key=value ...
# A task is a rank. The run's folder is named after the job, and a requeued job continues it.
#SBATCH --job-name=groundrod
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=TERM@60

srun "${PYTHON:-.venv/bin/python}" -m groundrod train "$@"
status=$?

# The ranks had SIGTERM a minute before the time limit, and saved. A pre-empted job is requeued by
# SLURM itself, and scancel ends this script before it gets here.
if [ "$status" -eq 143 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
