"""What `make test-windows` does inside Windows Python. Arguments choose steps."""

import _thread
import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
import traceback
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
SAMPLE = ["data.source=sample", "trainer.devices=2"]


def start(*words, **options):
    command = [sys.executable, "-m", *words]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(command, encoding="utf-8", errors="replace", **pipes, **options)


def call(*words, expect=0):
    process = start(*words)
    output = process.communicate(timeout=600)[0]
    assert process.returncode == expect, output
    return output


def summary(name):
    return json.loads(Path("runs", name, "summary.json").read_bytes())


def train(name, *settings):
    output = call("my_project", "train", *settings, f"run.dir=runs/{name}")
    assert "Traceback" not in output, output
    return summary(name)["metrics"]


def ddp():
    assert train("ddp", "mnist", "trainer.strategy=ddp", *SAMPLE)["test/acc"] > 0.93


def ddp_spawn():
    assert train("ddp_spawn", "mnist", "trainer.strategy=ddp_spawn", *SAMPLE)["test/acc"] > 0.93


def hogwild():
    settings = ["hogwild.replicas=true", "data.num_workers=1"]
    assert train("hogwild", "mnist_hogwild", *SAMPLE, *settings)["test/acc"] > 0.93


def a3c():
    assert train("a3c", "a3c_cartpole", "trainer.devices=2")["eval/return"] > 400


def evolve():
    short = ["evolve", "trainer.max_epochs=5"]
    alone = train("evolve1", *short, "data.num_workers=0")
    together = train("evolve2", *short, "trainer.devices=2", "data.num_workers=2")
    assert alone["best/nll"] == together["best/nll"]


def resume():
    """After the command was killed, which must leave no process behind."""
    settings = ["mnist", "data.source=sample", "trainer.max_epochs=6"]
    process = start("my_project", "train", *settings, "run.dir=runs/killed")
    next(line for line in process.stdout if line.startswith("epoch"))
    while not Path("runs/killed/checkpoints/last.ckpt").exists():
        time.sleep(0.05)
    family = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(signal.SIGTERM)  # on Windows, a kill
    assert not psutil.wait_procs(family, timeout=10)[1]
    assert "resumed from last.ckpt" in call("my_project", "resume")
    assert summary("killed")["metrics"]["test/acc"] > 0.93
    assert "finished" in call("my_project", "runs")


def background():
    """These checkpoints are large enough to be written while training goes on."""
    large = ["mnist", "data.source=sample", "model.width=96", "trainer.max_epochs=2"]
    short = ["trainer.limit_train_batches=4", "trainer.limit_val_batches=1"]
    train("large", *large, *short, "trainer.limit_test_batches=1")
    files = sorted(Path("runs/large/checkpoints").iterdir())
    assert [it.name for it in files] == ["best.ckpt", "last.ckpt", "previous.ckpt"]
    assert all(it.stat().st_size > 2**24 for it in files)
    assert "resumed from last.ckpt" in call("my_project", "resume", "trainer.max_epochs=3")


def evaluate():
    """eval starts again with the run's hash seed, and loads a checkpoint that holds a class."""
    Path("ordered.py").write_text(
        "import torch, lightning.pytorch as L\n"
        "class Model(L.LightningModule):\n"
        "    def __init__(self, kind=torch.nn.Linear):\n"
        "        super().__init__(); self.save_hyperparameters(); self.net = kind(1, 1)\n"
        "    def training_step(self, batch): return self.net(batch).sum()\n"
        "    def test_step(self, batch): self.log('hash', float(hash('text') % 99991))\n"
        "    def configure_optimizers(self): return torch.optim.SGD(self.parameters(), 0.1)\n"
        "    def train_dataloader(self): return torch.utils.data.DataLoader(torch.ones(1, 1))\n"
        "    test_dataloader = train_dataloader\n"
    )
    Path("ordered.yaml").write_text("model: {_target_: ordered.Model}\n")
    number = train("ordered", "ordered.yaml")["hash"]
    assert f"hash={number:.7g}" in call("my_project", "eval", "ordered")


def tune():
    """Of one setting, because each trial starts a new interpreter. The others are given."""
    given = ["run.compile=false", "run.fused_optimizer=false", "run.workers=0"]
    task = ["mnist_classic", "data.source=sample", "trainer.strategy=single", "trainer.devices=1"]
    output = call("my_project", "tune", *task, *given)
    assert re.search(r"threads=\d+ +\d\.\d\dx", output), output
    assert train("tuned", "mnist_classic_tuned", "trainer.max_epochs=3")["test/acc"] > 0.5


def interrupt():
    """Of `run()`, as a notebook's kernel does it."""
    import my_project

    def once_saved():
        while not Path("runs/interrupted/checkpoints/last.ckpt").exists():
            time.sleep(0.05)
        _thread.interrupt_main()

    threading.Thread(target=once_saved, daemon=True).start()
    settings = {"data.source": "sample", "trainer.max_epochs": 999, "run.dir": "runs/interrupted"}
    with contextlib.suppress(KeyboardInterrupt):
        my_project.run("mnist", settings | {"trainer.enable_progress_bar": False})
    assert summary("interrupted")["status"] == "interrupted"


def sweep():
    """With its best trial first. It is stopped as `run()` stops its command, and then continued."""
    Path("sweep.yaml").write_text(
        "method: grid\nearly_terminate: {type: hyperband, min_iter: 1}\n"
        "command: [train, mnist, data.source=sample, trainer.max_epochs=2, '${args}']\n"
        "parameters: {model.lr: {values: [0.01, 0.00001, 0.000001]}}\n"
    )
    stopping = os.environ | {"MY_PROJECT_STOP_FILE": str(Path("stop").absolute())}
    process = start("my_project", "sweep", "sweep.yaml", "--jobs=1", env=stopping)
    next(line for line in process.stdout if line.startswith("trial-002 started"))
    Path("stop").touch()
    assert "trial-002 interrupted" in process.communicate(timeout=120)[0]
    output = call("my_project", "sweep", "sweep.yaml", "--jobs=1")
    assert "2 of 3 trials to run" in output
    assert "stopped early" in output
    assert output.rstrip().endswith("model.lr=0.01")


def repeat():
    short = ["mnist", "data.source=sample", "trainer.max_epochs=2", "run.dir=runs/seeds"]
    assert "over run.seed" in call("my_project", "repeat", *short, "run.seed=0,1")
    assert "highest val/acc" in call("my_project", "compare", "runs/seeds")
    assert "Deleted 2 file(s)" in call("my_project", "prune", "runs/seeds", "--yes")


def script():
    """Of two fits on two ranks. It is stopped in the second, and must end as an unbroken one."""
    words = ["train", "trainer.strategy=ddp", "trainer.devices=2", "run.dir=run", "--", "train.py"]
    for name in ("whole", "broken"):
        Path(name).mkdir()
        Path(name, "train.py").write_bytes(Path(__file__).with_name("two_fits.py").read_bytes())
    with contextlib.chdir("whole"):
        assert "Traceback" not in (output := call("my_project", *words)), output
    with contextlib.chdir("broken"):
        stopping = os.environ | {"MY_PROJECT_STOP_FILE": str(Path("stop").absolute())}
        process = start("my_project", *words, env=stopping | {"STOPS": "1"})
        output = process.communicate(timeout=600)[0]
        assert (process.returncode, "Traceback" in output) == (143, False), output
        assert "resumed from last.ckpt" in (output := call("my_project", "resume", "run")), output
    whole, broken = (Path(it, "results.txt").read_text().splitlines() for it in ("whole", "broken"))
    assert (len(whole), whole) == (2, broken), (whole, broken)
    for name in ("whole", "broken"):
        files = sorted(it.name for it in Path(name, "out").glob("*/*.*"))
        assert files == ["best.ckpt", "best.ckpt", "weights.pt", "weights.pt"], files


def refusal():
    output = call("my_project", "train", "trainer.strategy=ddp_fork", expect=2)
    assert "which Windows does not have" in output


def doctor():
    assert "Training can work." in call("my_project", "doctor")


def update():
    errors = Path("src/my_project/runtime/common/errors.py")
    original = errors.read_bytes()
    errors.write_bytes(original + b"# mine\n")
    assert "errors.py (edited)" in call("my_project", "update", str(ROOT), expect=2)
    assert "1 file(s) changed" in call("my_project", "update", str(ROOT), "--force")
    assert errors.read_bytes() == original
    call("my_project", "runs")


if __name__ == "__main__":
    assert sys.platform == "win32"
    call("cookiecutter", str(ROOT), "--no-input")
    os.chdir("my-project")
    os.environ.update(PYTHONPATH=str(Path("src").absolute()), PYTHONIOENCODING="utf-8")
    sys.path.insert(0, os.environ["PYTHONPATH"])
    failed = False
    runs = (ddp, ddp_spawn, hogwild, a3c, evolve, resume, background, evaluate, interrupt)
    for step in (*runs, script, sweep, repeat, tune, refusal, doctor, update):
        if step.__name__ in sys.argv[1:] or not sys.argv[1:]:
            began, verdict = time.monotonic(), "passed"
            try:
                step()
            except Exception:
                failed, verdict = True, f"FAILED\n{traceback.format_exc()}"
            print(f"{step.__name__} ({time.monotonic() - began:.0f} s): {verdict}", flush=True)
    sys.exit(failed)
