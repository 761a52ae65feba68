"""Stop a run that trains on a stream, resume it, and compare the rows with an unbroken run's."""

import re
from pathlib import Path

import torch
from beside_one import words
from collective_cases import WithoutStatistics

from warm import command

KINDS = {}


def kind(make):
    """Register a function that makes a training loader, whose batches have an `id` for each row."""
    KINDS[make.__name__] = make
    return make


class Reads(WithoutStatistics):
    def __init__(self, kind, stop_at=None, size=4):
        super().__init__(stop_at)
        self.kind, self.size = kind, size

    def train_dataloader(self):
        return KINDS[self.kind](self.size)

    def training_step(self, batch):
        parts = batch if isinstance(batch, list) else [batch]
        ids = torch.cat([it["id"] for it in parts])
        with Path(self.logger.log_dir, f"rows-{self.global_rank}").open("a") as file:
            print(self.global_step, *ids.tolist(), file=file)
        inputs = (ids.float()[:, None] + torch.arange(8)).sin()
        return super().training_step([inputs, inputs[:, 0]])

    def on_train_batch_end(self, *_):
        if not self.trainer.ckpt_path:
            super().on_train_batch_end()


def steps(folder):
    found = {}
    for file in Path(folder).glob("rows-*"):
        for step, *ids in (map(float, it.split()) for it in file.read_text().splitlines()):
            found[step] = sorted(found.get(step, []) + ids)
    return found


def train(folder, kind, *settings, ranks=1, stop_at=None, module=Reads):
    own = f"model.kind={kind}", f"model.stop_at={stop_at or 'null'}", f"run.dir={folder}"
    length = "trainer.max_steps=30", "trainer.max_epochs=-1", "run.batches_per_step=2"
    arguments = words(module, ranks, *own, *length, *settings)
    return command("train", *arguments, expect=143 if stop_at else 0).output


def resume(*settings, ranks=1, expect=0):
    devices = f"trainer.strategy={'ddp_fork' if ranks > 1 else 'auto'}", f"trainer.devices={ranks}"
    return command("resume", "broken", *devices, *settings, expect=expect).output


def assert_goes_on(kind, stop_at, first=1, then=1, *settings, module=Reads):
    """Return what the resumed run prints."""
    train("whole", kind, *settings, module=module)
    train("broken", kind, *settings, ranks=first, stop_at=stop_at, module=module)
    Path("made").write_text("")
    output = resume(ranks=then)
    assert steps("broken") == steps("whole"), output
    assert not re.search("note: (a training|no check|the check)|warning", output), output
    return output
