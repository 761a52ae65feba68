#!/bin/bash
# From the project's folder, after `make install`:
#   sbatch --nodes=2 --ntasks-per-node=4 --gpus-per-node=4 --cpus-per-task=8 \
#     scripts/train.sbatch CONFIG key=value ...
# A task is a rank. The run's folder is named after the job, and a requeued job continues it.
#SBATCH --job-name=groundrod
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=TERM@60

# Each rank must see all the GPUs that the job has on its node, however they were asked for.
unset SLURM_GPUS_PER_TASK SLURM_GPU_BIND SLURM_TRES_PER_TASK SLURM_TRES_BIND

# The name that SLURM has for this node, rank 0's, need not be one that the others can look up.
if [[ $SLURM_NNODES -gt 1 && $(scontrol show node "$SLURMD_NODENAME") =~ NodeAddr=([^ ]+) ]]; then
    export MASTER_ADDR=${MASTER_ADDR:-${BASH_REMATCH[1]}}
fi

# Some versions of srun don't inherit --cpus-per-task.
srun ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \
    "${PYTHON:-.venv/bin/python}" -m groundrod train "$@"
status=$?

# The ranks had SIGTERM a minute before the time limit, and saved. A pre-empted job is requeued by
# SLURM itself, and scancel ends this script before it gets here.
if [ "$status" -eq 143 ]; then
    # In an array, one element has the id of the whole, which would requeue its siblings too.
    element=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
    scontrol requeue "${element:-$SLURM_JOB_ID}"
fi
exit "$status"
