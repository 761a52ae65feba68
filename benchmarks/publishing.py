"""Turn measurements into the tables and the chart in docs/template/benchmarks.md."""

from collections.abc import Iterator
from math import ceil, log2
from statistics import median

from comparisons import EXAMPLES, GPU, RUNTIME, Row
from doc_tables import replace_table, shown
from matplotlib.figure import Figure
from measuring import HERE, Figures
from networks import SCRIPTS

RESULTS = HERE / "results.json"
PAGE = HERE.parent / "docs/template/benchmarks.md"
Results = dict[str, list[Figures]]
Table = Iterator[list[str]]  # its heading, then its rows

_NAMES = {"cnn": "CNN", "mlp": "MLP", "transformer": "Transformer", "unet": "U-Net"}
_NAMES["resnet"] = "ResNet-18"
_RANKS = (8, 64, 512)


def publish(results: Results) -> None:
    tables = [it(results) for it in (_speeds, _scripts, _traffic, _sizes, _patches)]
    titles = {"The runtime": RUNTIME, "The examples": EXAMPLES, "On a GPU": GPU}
    for head, *rows in (*tables, *(_compare(*it, results) for it in titles.items())):
        if rows:
            print(replace_table(PAGE, head, rows))
    _chart(results)


def _gain(runs: list[Figures], name: str, against: str = "stock") -> float:
    return sum(it[name] for it in runs) / sum(it[against] for it in runs)


def _cell(runs: list[Figures], name: str) -> str:
    return shown([it[name] for it in runs])


def _speeds(results: Results) -> Table:
    yield ["Samples/s", "Stock Lightning", "Here", "Ratio", "After `tune`", "It kept", "It took, s"]
    jobs = {f"{name}, 2 ranks": job for job, name in _NAMES.items()}
    jobs |= {"MLP, 1 process": "mlp_1", "MLP, 8 ranks": "mlp_8", "MLP, 16 ranks": "mlp_16"}
    for name, job in jobs.items():
        runs, tuned = results[job], ["", "", ""]
        if "tuned" in runs[0]:
            kept = [f"`{it[4:]}`" for it in runs[0] if it.startswith("run.")] or ["nothing"]
            tuned = [f"{_gain(runs, 'tuned'):.2f}", ", ".join(kept), _cell(runs, "tuning")]
        yield [
            name,
            _cell(runs, "stock"),
            _cell(runs, "ours"),
            f"{_gain(runs, 'ours'):.2f}",
            *tuned,
        ]


def _scripts(results: Results) -> Table:
    starts = ["First step under Python, s", "as a config", "as a script", "without `DEVICES`"]
    yield ["As a script", "Share of the config's rate", *starts]
    for job in SCRIPTS:
        ways = "stock", "ours", "script", "unannounced"
        starts = [_cell(results[job], f"{it}_start") for it in ways]
        yield [_NAMES[job], f"{_gain(results[job], 'script', 'ours'):.2f}", *starts]


def _traffic(results: Results) -> Table:
    """Each count is carried on in a straight line from 4 and 16 ranks."""
    yield ["Computed, for one rank", *(f"{it} ranks" for it in _RANKS)]
    yield ["Gradients sent, in sizes of the model", *(f"{2 - 2 / it:.2f}" for it in _RANKS)]
    for name, when, norm in (
        ("Ours in a step", "step", False),
        ("With a BatchNorm layer", "step", True),
        ("Ours at an epoch's end", "epoch", False),
    ):
        (few,), (many,), cells = results[f"traffic_4_{norm}"], results[f"traffic_16_{norm}"], []
        for ranks in _RANKS:
            size = few[f"{when}_bytes"]
            size += (many[f"{when}_bytes"] - size) * (ranks - 4) / 12
            hops = {"all_reduce": 2 * (ranks - 1), "all_gather": ranks - 1}  # round a ring
            hops |= dict.fromkeys(("broadcast", "scatter", "barrier"), ceil(log2(ranks)))
            calls = {kind: many.get(f"{when}_{kind}", 0) for kind in hops}
            figures = sum(calls.values()), size, sum(it * hops[k] for k, it in calls.items())
            cells.append("{} calls, {} B, {} hops".format(*(shown([it]) for it in figures)))
        yield [name, *cells]


_SIZES = {
    "first_step": {
        "": "Shuffled rows of a plain DataLoader, on two ranks",
        "ours_first_step": "from the command's start to the first step, s",
        "stock_first_step": "the same under stock Lightning",
        "ours_peak": "a rank's peak memory, MB",
        "stock_peak": "the same under stock Lightning",
    },
    "long_epoch": {
        "": "Steps into a shuffled epoch of 70 million rows",
        "resumed": "from `resume` to the next step, s",
    },
    "long_log": {
        "": "Rows of 50 metrics in metrics.csv",
        "resumed": "from `resume` to the next step, s",
        "parsed": "the same without the run's kept curves",
        "stopped": "from SIGTERM to the exit, s",
        "peak": "the supervisor's peak memory, MB",
    },
    "hogwild_save": {
        "": "Millions of parameters, with Adam and two Hogwild workers",
        "plain": "peak PSS without checkpoints, MB",
        "saving": "peak PSS with them, MB",
        "save": "the last save, until it is on the disk, s",
    },
    "epoch_start": {
        "": "Shuffled rows, outside a run",
        "loader_first": "to the first batch of `loader()`, s",
        "DataLoader_first": "the same for a plain DataLoader",
        "loader_added": "the memory that `loader()` adds, MB",
        "DataLoader_added": "the same for a plain DataLoader",
    },
    "predictions": {
        "": "Rows of a CSV file to `predict`, with the starting point for tables",
        "seconds": "the whole command, s",
        "peak": "its peak PSS, MB",
    },
}


def _sizes(results: Results) -> Table:
    yield ["Case", "Usual size", "Large size"]
    for case, labels in _SIZES.items():
        jobs = {int(k.rpartition("_")[2]): it for k, it in results.items() if k.startswith(case)}
        yield [f"**{labels['']}**", *(f"**{it:,}**" for it in jobs)]
        for name in filter(None, labels):
            yield [labels[name], *(_cell(it, name) for it in jobs.values())]


def _patches(results: Results) -> Table:
    yield ["Variant", "Longer step, median of the turns", "Quartiles"]
    figures = results["patches"][0]
    for name in (it[:-2] for it in figures if it.endswith(" 2")):
        low, middle, high = (f"{figures[f'{name} {it}']:z.0%}" for it in (1, 2, 3))
        yield [
            " ".join(f"`{it}`" if "_" in it else it for it in name.split()),
            middle,
            f"{low} to {high}",
        ]


def _compare(title: str, rows: list[Row], results: Results) -> Table:
    def values(source: str) -> list[float]:
        job, figure = source.split(":")
        return [run[figure] for run in results.get(job, [])]

    yield [title, "Here", "Baseline", "Its figure", "Ratio"]
    for row in rows:
        ours, candidates = values(row.ours), [values(each) for each in row.theirs.split()]
        if ours and all(candidates):
            theirs = max(candidates, key=median)
            ratio = median(ours) / median(theirs)
            yield [row.measure, shown(ours), row.against, shown(theirs), f"{ratio:.2f}"]


def _chart(results: Results) -> None:
    figure = Figure(figsize=(6, 2.8), layout="constrained")
    axes = figure.subplots()
    for shift, variant, label in ((-0.2, "ours", "as it is"), (0.2, "tuned", "after tune")):
        places = [it + shift for it in range(len(_NAMES))]
        bars = axes.barh(places, [_gain(results[it], variant) for it in _NAMES], 0.4, label=label)
        axes.bar_label(bars, fmt="%.2f", padding=2)
    axes.set_yticks(range(len(_NAMES)), [*_NAMES.values()])
    axes.set(xlabel="times as fast as stock Lightning, on two CPU ranks", xmargin=0.1)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.legend()
    figure.savefig(PAGE.with_suffix(".png"), dpi=90)
