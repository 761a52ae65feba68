"""Which of our figures stands beside which baseline's."""

from typing import NamedTuple

from measuring import RATE


class Row(NamedTuple):
    measure: str
    ours: str  # job:figure
    against: str
    theirs: str  # of several, the largest counts


def _importing(beside: str) -> tuple[str, str]:
    return "`import lightning`", f"import_beside_{beside}:seconds"


def _safeguards(strategy: str) -> Row:
    measure, job = f"`mnist_classic` with safeguards, `{strategy}`, s", f"checks_{strategy}"
    return Row(measure, f"{job}:stop", "`run.checks=off`", f"{job}:off")


def _shards(ranks: int) -> Row:
    measure = f"A model of 2 GB, `fsdp2` on {ranks} ranks, a rank's peak, MB"
    return Row(measure, f"shards_{ranks}:memory", "one process", "shards_1:memory")


RUNTIME = [
    Row("Pause for a 720 MB checkpoint, s", "save:ours", "stock Lightning DDP", "save:stock"),
    Row("MLP with `run.exact_sums`, samples/s", "mlp:exact", "without it", "mlp:ours"),
    *map(_safeguards, ("hogwild", "ddp")),
    Row("`mnist_classic` with `run.remote`, s", "remote:with", "without it", "remote:without"),
    *map(_shards, (2, 4)),
    Row("To the first step, `ddp`, s", "ddp:first_step", *_importing("launch")),
    Row("To the first step, `ddp_spawn`, s", "ddp_spawn:first_step", *_importing("launch")),
    Row("`check` of the starter task, s", "check:seconds", *_importing("check")),
    Row("`--help`, s", "help:seconds", *_importing("check")),
    Row("`runs`, with ten runs, s", "runs:seconds", *_importing("check")),
    Row("`runs`, with 1,000 runs, s", "thousand_runs:seconds", *_importing("sweep")),
    Row("`compare`, 20 runs of 200,000 rows, s", "compare:seconds", *_importing("sweep")),
    Row("A sweep of eight tiny trials, s", "eight_trials:seconds", *_importing("sweep")),
]

_STOCK = "stock DDP with per-sample transforms"
_HOGWILD = "`mnist_classic`, `hogwild`, samples/s", f"classic_hogwild:{RATE}"
_PONG = "Pong, agent steps/s", f"pong:{RATE}"
EXAMPLES = [
    Row(*_HOGWILD, _STOCK, "lightning_ddp:rate"),
    Row(*_HOGWILD, "plain Hogwild", "plain_hogwild:rate"),
    Row(*_HOGWILD, "two bare loops", "ceiling:rate"),
    Row("`mnist_classic`, `ddp`, samples/s", f"classic_ddp:{RATE}", _STOCK, "lightning_ddp:rate"),
    Row(
        "`mnist_classic`, `hogwild`, peak PSS, MB",
        "hogwild_memory:memory",
        _STOCK,
        "lightning_memory:memory",
    ),
    Row(
        "`mnist_hogwild`, whole command, s",
        "mnist_hogwild:seconds",
        "plain Hogwild",
        "plain_hogwild:seconds",
    ),
    Row(*_PONG, "stepwise LSTM A3C", "stepwise_a3c:rate"),
    Row(*_PONG, "SB3's A2C", "sb3_pong:rate"),
    Row(
        "`image_folder`, `auto` workers, samples/s",
        f"workers_auto:{RATE}",
        "the best of 0, 1 and 2 workers",
        " ".join(f"workers_{it}:{RATE}" for it in range(3)),
    ),
]

_ALONE = "`mnist_classic`, one process, samples/s", f"gpu_classic:{RATE}"
_FOUR = "`mnist_classic`, four `hogwild` workers, samples/s", f"gpu_hogwild:{RATE}"
_GPU_PONG = "Pong, four workers, agent steps/s", f"gpu_pong:{RATE}"
GPU = [
    *(
        Row(f"Unchanged `{it}`, samples/s", f"gpu_{it}:ours", "stock Lightning", f"gpu_{it}:stock")
        for it in ("cnn", "mlp", "transformer", "unet", "resnet")
    ),
    Row(*_ALONE, "stock Lightning with per-sample transforms", "gpu_lightning:rate"),
    Row(*_ALONE, "the same, with 8 loader workers", "gpu_lightning_8:rate"),
    Row(*_FOUR, "plain Hogwild, by CUDA IPC", "gpu_plain_hogwild:rate"),
    Row(*_GPU_PONG, "stepwise LSTM A3C, on the CPUs", "gpu_stepwise_a3c:rate"),
    Row(*_GPU_PONG, "ours, on the CPUs", f"gpu_pong_on_cpu:{RATE}"),
]
