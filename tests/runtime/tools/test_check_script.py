"""`check` of a user's script."""

import json
import signal
from pathlib import Path

import pytest

from warm import command, linux

pytestmark = linux

START = """\
import argparse, os, shutil, sys, time
from pathlib import Path
import pytorch_lightning as pl, torch, wandb
from pytorch_lightning.loggers import CSVLogger, WandbLogger
from torch.utils.data import DataLoader, Dataset

class Rows(Dataset):
    def __len__(self):
        return 96
    def __getitem__(self, index):
        return torch.arange(4.0).add(index).sin(), torch.tensor([index / 96])

class Net(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 1)
    def training_step(self, batch):
        return (self.net(batch[0]) - batch[1]).square().mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
"""

CORRECT = """
class Saves(Net):
    def on_train_epoch_end(self):
        self.logger.experiment.log({"epoch": 1})
        torch.save(self.state_dict(), "kept/model.pt")

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float, required=True)
    parser.parse_args()
    if not Path("data/rows").exists():
        os.mkdir("data")
        Path("data/part").write_text("rows")
        os.rename("data/part", "data/rows")
        os.write(os.open("kept/downloads", os.O_WRONLY | os.O_APPEND), b"once")
    shutil.rmtree("kept")
    os.makedirs(out := f"out/{time.time()}")
    assert wandb.init(mode="offline").disabled
    model = Saves().to("cuda" if torch.cuda.is_available() else "cpu")
    model.hparams.loss = torch.nn.MSELoss()  # so that its checkpoints hold an object
    loggers = [WandbLogger(), CSVLogger(out)]
    trainer = pl.Trainer(accelerator="gpu", devices=4, max_epochs=9, logger=loggers)
    trainer.fit(model, DataLoader(Rows(), 4, shuffle=True, num_workers=1))
    os.write(os.open("kept/downloads", os.O_WRONLY | os.O_APPEND), b"went on")
"""

MISTAKEN = """
class Mistaken(Net):
    scale, warmed = torch.ones(4), 0
    def training_step(self, batch):
        self.warmed = self.warmed / 2 + batch[1].mean().item()
        return self.warmed * self.net(batch[0] * self.scale).square().mean()

pl.Trainer(max_epochs=9).fit(Mistaken(), DataLoader(Rows(), 4, num_workers=1))
"""

HOGWILD = """
class Alone(Net):
    def on_train_start(self):
        if "Hogwild" in type(self.trainer.strategy).__name__:
            raise ValueError("under hogwild")

if __name__ == "__main__":
    os.mkdir("out") if not os.path.exists("out") else sys.exit("out is there")
    pl.Trainer(strategy="hogwild", devices=3, max_epochs=1).fit(Alone(), DataLoader(Rows(), 4))
"""


def check(text, *arguments, expect):
    Path("train.py").write_text(START + text)
    return command("check", "--json", "--", "train.py", *arguments, expect=expect).output


def files():
    return {str(path) for path in Path().rglob("*")} - {"train.py"}


def test_correct_script_passes_downloads_once_and_leaves_its_folder_as_it_was():
    Path("kept").mkdir()
    Path("kept/model.pt").write_text("precious")
    Path("kept/downloads").touch()
    result = json.loads(check(CORRECT, "--lr", "0.1", expect=0))
    assert [it["status"] for it in result["rehearsals"]] == ["passed"] * 5
    assert files() == {"kept", "kept/model.pt", "kept/downloads"}
    assert Path("kept/model.pt").read_text() == "precious"
    assert Path("kept/downloads").read_text() == "once"


@pytest.mark.preloaded
def test_mistaken_script_without_a_main_guard():
    found = json.loads(check(MISTAKEN, expect=1))["findings"]
    assert [(it["fails"], (it["code"] or it["where"])[:12]) for it in found] == [
        ("on any GPU", "return self."),
        ("on Windows and macOS", "pl.Trainer(m"),
        ("on several ranks", "self.warmed "),
    ]
    assert "no main guard" in found[1]["message"]
    assert not files()


def test_scripts_own_strategy_decides_and_it_may_insist_on_a_new_folder():
    result = json.loads(check(HOGWILD, expect=1))
    assert [it["message"] for it in result["findings"]] == ["ValueError: under hogwild"]
    assert [it["status"] for it in result["rehearsals"]].count("passed") == 4
    assert not files()


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("", "without calling fit()"),
        (
            "sys.exit('no such flag')",
            "status 1 before it called fit(). It last printed:\n  no such",
        ),
        ("raise KeyError('size')", "failed at train.py:"),
    ],
)
def test_script_that_does_not_fit_gets_one_message(text, reason):
    output = check(f"os.mkdir('out')\n{text}\n", expect=2)
    assert (output.count("error: "), reason in output, files()) == (1, True, set())


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
def test_check_that_is_stopped_takes_the_scripts_files_away(name):
    number = getattr(signal, name)
    stop = f"os.kill(int(os.environ['SUPERVISOR']), {number:d})\n"  # make passes it on again
    check(
        f"os.mkdir('out'); torch.save(1, 'out/a.pt')\n{2 * stop}time.sleep(60)", expect=128 + number
    )
    assert not files()
