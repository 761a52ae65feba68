"""Turn measurements into the tables and the chart in docs/template/benchmarks.md."""

from statistics import median
from typing import NamedTuple

from doc_tables import replace_table
from matplotlib.figure import Figure
from measuring import HERE, RATE, Figures

RESULTS = HERE / "results.json"
PAGE = HERE.parent / "docs/template/benchmarks.md"
CONTINUOUS_TASKS = ("Pendulum-v1", "HalfCheetah-v5", "Hopper-v5")
Bars = dict[str, tuple[float, float]]  # how many times better we are, and should be


class Row(NamedTuple):
    measure: str
    ours: str  # job:figure
    against: str
    theirs: str  # of several, the best counts
    target: float | None = None
    more_is_better: bool = True
    paired: bool = False  # each of our figures was taken side by side with one of theirs


def unchanged_rows() -> list[Row]:
    stock = "stock Lightning DDP"
    return [
        _unchanged("CNN", "cnn:ours", stock, 1.5),
        _unchanged("MLP", "mlp:ours", stock, 2),
        _unchanged("CNN after `tune`", "cnn:tuned", stock, 2.2),
        _unchanged("MLP after `tune`", "mlp:tuned", stock, 2.2),
        _cost_of_the_same_run("one process", "same_1"),
        _cost_of_the_same_run("two ranks", "same_2"),
        Row(
            "MLP with `run.exact_sums`, samples/s",
            "same_2:exact",
            "without it",
            "same_2:ours",
            paired=True,
        ),
        Row("Pause for a 720 MB checkpoint, s", "save:ours", stock, "save:stock", 0.2, False),
    ]


def _cost_of_the_same_run(where: str, job: str) -> Row:
    before = "the release whose run depends on its devices", f"{job}:release"
    return Row(f"MLP on {where}, samples/s", f"{job}:ours", *before, 0.97, paired=True)


def _unchanged(name: str, ours: str, against: str, target: float) -> Row:
    stock = f"{ours.partition(':')[0]}:stock"
    return Row(f"{name}, samples/s", ours, against, stock, target, paired=True)


def cpu_rows() -> list[Row]:
    hogwild = "`mnist_classic`, `hogwild`, samples/s", f"classic_hogwild:{RATE}"
    stock = "stock DDP with per-sample transforms", "lightning_ddp:rate"
    importing = "`import lightning`", "import:seconds"
    fixed = "the best of 0, 1 and 2 workers", " ".join(f"workers_{n}:{RATE}" for n in range(3))
    pong = "Pong, agent steps/s", f"pong:{RATE}"
    whole = "`mnist_hogwild`, whole command, s", "mnist_hogwild:seconds"
    cartpole = "CartPole, training time, s", "cartpole:train/seconds"
    check = "`check` of the starter task, s", "check:seconds"
    search = "`bayes` with `early_terminate`, steps to the same best", "search:bayes"
    beside_sweep = importing[0], "import_beside_sweep:seconds"
    beside_launch = importing[0], "import_beside_launch:seconds"
    memory = "`mnist_classic`, `hogwild`, peak PSS, MB", "hogwild_memory:memory"
    copying = "`mnist_classic` with `run.remote`, `ddp`, s", "remote:with"
    alone = "one process", "shards_1:memory"
    return [
        Row(*hogwild, *stock, 4),
        Row(*hogwild, "plain Hogwild", "plain_hogwild:rate", 3),
        Row(*hogwild, "two bare loops", "ceiling:rate", 0.8),
        Row("`mnist_classic`, `ddp`, samples/s", f"classic_ddp:{RATE}", *stock, 2.5),
        _cost_of_safeguards("hogwild"),
        _cost_of_safeguards("ddp"),
        Row(*pong, "stepwise LSTM A3C", "stepwise_a3c:rate", 4),
        Row(*pong, "SB3's A2C", "sb3_pong:rate", 4),
        Row("`image_folder`, `auto` workers, samples/s", f"workers_auto:{RATE}", *fixed, 0.9),
        Row(*whole, "plain Hogwild", "plain_hogwild:seconds", 0.6, False),
        Row(*cartpole, "SB3's A2C, as it comes", "sb3_cartpole:training", 0.25, False),
        Row(*cartpole, "SB3's A2C, 8 environments", "sb3_cartpole_8:training", 0.25, False),
        Row("To the first step, `hogwild`, s", "mnist_hogwild:first_step", *importing, 1.6, False),
        Row("To the first step, `ddp`, s", "ddp:first_step", *beside_launch, 1.2, False),
        Row(
            "To the first step, `ddp_spawn`, s", "ddp_spawn:first_step", *beside_launch, 1.5, False
        ),
        Row("`--help`, s", "help:seconds", *importing, 0.1, False),
        Row("`runs`, with ten runs, s", "runs:seconds", *importing, 0.1, False),
        Row(*check, importing[0], "import_beside_check:seconds", 3, False),
        Row("`runs`, with 1,000 runs, s", "thousand_runs:seconds", *beside_sweep),
        Row("`compare`, 20 runs of 200,000 rows, s", "compare:seconds", *beside_sweep),
        Row("A sweep of eight tiny trials, s", "eight_trials:seconds", *beside_sweep, 2.5, False),
        Row(*search, "30 random trials", "search:random", 0.5, False),
        Row(*memory, stock[0], "lightning_memory:memory", 1, False),
        Row(*copying, "without it", "remote:without", 1.02, False, paired=True),
        *(
            Row(
                f"A model of 2 GB, `fsdp2` on {it} ranks, a rank's peak, MB",
                f"shards_{it}:memory",
                *alone,
            )
            for it in (2, 4)
        ),
    ]


def _cost_of_safeguards(strategy: str) -> Row:
    measure, job = f"`mnist_classic` with safeguards, `{strategy}`, s", f"checks_{strategy}"
    return Row(measure, f"{job}:stop", "`run.checks=off`", f"{job}:off", 1.02, False, paired=True)


def gpu_rows() -> list[Row]:
    alone = "`mnist_classic`, one process, samples/s", f"gpu_classic:{RATE}"
    hogwild = "`mnist_classic`, four `hogwild` workers, samples/s", f"gpu_hogwild:{RATE}"
    pong = "Pong, four workers, agent steps/s", f"gpu_pong:{RATE}"
    return [
        _unchanged("Unchanged CNN", "gpu_cnn:ours", "stock Lightning", 1.3),
        _unchanged("Unchanged MLP", "gpu_mlp:ours", "stock Lightning", 1.3),
        _unchanged("Unchanged ResNet-18", "gpu_resnet:ours", "stock Lightning", 1),
        Row(*alone, "stock Lightning with per-sample transforms", "gpu_lightning:rate"),
        Row(*alone, "the same, with 8 loader workers", "gpu_lightning_8:rate"),
        Row(*hogwild, "plain Hogwild, by CUDA IPC", "gpu_plain_hogwild:rate"),
        Row(*pong, "stepwise LSTM A3C, on the CPUs", "gpu_stepwise_a3c:rate"),
        Row(*pong, "ours, on the CPUs", f"gpu_pong_on_cpu:{RATE}"),
    ]


def publish(results: dict[str, list[Figures]]) -> None:
    bars: Bars = {}
    tables = {"Unchanged code": unchanged_rows(), "On two cores": cpu_rows()}
    for title, rows in (tables | {"On a GPU": gpu_rows()}).items():
        lines, gains = _compare(rows, results)
        if not lines:
            continue
        columns = [title, "Ours", "Baseline", "Its figure", "Ratio", "Target"]
        print(replace_table(PAGE, columns, lines))
        bars |= gains
    figures = ("seconds", "untrained", "ours", "sb3")
    returns = [
        [task, *(_shown([run[name] for run in results[task]]) for name in figures)]
        for task in CONTINUOUS_TASKS
        if task in results
    ]
    columns = ["Continuous task", "Training time, s", "Untrained", "`a3c_continuous`", "SB3's A2C"]
    print(replace_table(PAGE, columns, returns))
    games = [
        [str(seed), *(_shown([run[name]]) for name in ("minutes", "steps", "last", "test"))]
        for seed, run in enumerate(results.get("pong_learning", []))
    ]
    columns = ["Pong's seed", "Training time, min", "Agent steps", "Last evaluation", "Test"]
    print(replace_table(PAGE, columns, games))
    _chart(bars)


def _compare(rows: list[Row], results: dict[str, list[Figures]]) -> tuple[list[list[str]], Bars]:
    """The cells of the rows that were measured, and a bar for each that has a target."""

    def values(source: str) -> list[float]:
        job, figure = source.split(":")
        return [run[figure] for run in results.get(job, [])]

    lines, bars = [], {}
    for row in rows:
        ours, candidates = values(row.ours), [values(each) for each in row.theirs.split()]
        if not (ours and all(candidates)):
            continue
        theirs = max(candidates, key=median)
        ratio = sum(ours) / sum(theirs) if row.paired else median(ours) / median(theirs)
        lines.append([row.measure, _shown(ours), row.against, _shown(theirs), f"{ratio:.2f}"])
        if row.target:
            power, sign = (1, "≥") if row.more_is_better else (-1, "≤")
            gain, needed = ratio**power, row.target**power
            lines[-1].append(f"{sign} {row.target:g}" + ", **missed**" * (gain < needed))
            label = f"{row.measure.rpartition(',')[0]}\nagainst {row.against}"
            bars[label.replace("`", "")] = gain, needed
        else:
            lines[-1].append("none")
    return lines, bars


def _shown(numbers: list[float]) -> str:
    three = (median(numbers), min(numbers), max(numbers))
    texts = [f"{n:,.0f}" if abs(n) >= 100 else f"{n:.3g}" for n in three]
    return texts[0] if len(numbers) == 1 else "{} ({} to {})".format(*texts)


def _chart(bars: Bars) -> None:
    figure = Figure(figsize=(8, 9.5), layout="constrained")
    axes = figure.subplots()
    gains, targets = zip(*bars.values(), strict=True)
    labels = [f"{label}: {gain:.2g}x" for label, gain in zip(bars, gains, strict=True)]
    axes.barh(labels, [gain - 1 for gain in gains], left=1, color="#1769c2")
    axes.plot(targets, labels, "|", color="#d9480f", markersize=18, mew=2, label="target")
    axes.set(xscale="log", xlim=(0.4, 2 * max(gains)), xlabel="times better than the baseline")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.tick_params(axis="y", labelsize=8)
    axes.invert_yaxis()
    axes.legend()
    figure.savefig(PAGE.with_suffix(".png"), dpi=90)
