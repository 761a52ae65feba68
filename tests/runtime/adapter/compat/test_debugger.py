import os
import select
import time
from contextlib import suppress

import pytest
from beside_one import words
from collective_cases import Plain
from torch.utils.data import DataLoader

from groundrod import cli

from warm import launch, linux, wait

pytestmark = linux


class Pauses(Plain):
    def training_step(self, batch):
        if self.global_step == 3 and self.global_rank == self.trainer.world_size - 1:
            rather_long_name = 6  # noqa: F841
            breakpoint()
        return super().training_step(batch)


def collate(rows):
    if rows[0] == 8:
        rather_long_name = 6  # noqa: F841
        breakpoint()
    return Plain().train_dataloader().dataset[rows]


class PausesInAWorker(Plain):
    def train_dataloader(self):
        return DataLoader(range(32), 4, collate_fn=collate, num_workers=1)


def read_until(terminal, text):
    seen, deadline = "", time.monotonic() + 40
    while text not in seen and select.select([terminal], [], [], deadline - time.monotonic())[0]:
        seen += os.read(terminal, 2**16).decode()
    assert text in seen, seen


@pytest.mark.parametrize(("module", "ranks"), [(Pauses, 1), (Pauses, 2), (PausesInAWorker, 1)])
@pytest.mark.thorough_except("*Pauses-1*")
def test_pdb_completes_remembers_and_may_take_its_time(module, ranks, monkeypatch):
    terminal, inner = os.openpty()
    stock = cli.main

    def at_the_terminal(arguments):
        import pdb
        import sys

        os.dup2(inner, 0)
        sys.stdin = open(0, closefd=False)  # noqa: SIM115
        pdb.set_trace = pdb.set_trace.__self__._saved[-1][0]  # pytest has replaced these
        sys.breakpointhook = sys.__breakpointhook__
        return stock(arguments)

    monkeypatch.setattr(cli, "main", at_the_terminal)
    settings = "run.stall_timeout=1.5", "trainer.max_epochs=1"
    pid = launch(["train", *words(module, ranks, *settings)], inner)
    try:
        read_until(terminal, "(Pdb) ")
        os.write(terminal, b"p 7 * rather_l\t\n")
        read_until(terminal, "42\r\n(Pdb) ")
        time.sleep(4.5)
        os.write(terminal, b"\x1b[A * 100\n")
        read_until(terminal, "4200\r\n(Pdb) ")
        os.write(terminal, b"c\n")
        read_until(terminal, "finished")
    finally:
        code = wait(pid, 20)
        with suppress(OSError):
            os.close(terminal), os.close(inner)
    assert code == 0
