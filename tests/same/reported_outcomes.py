"""Judge a module on two ranks by its run on one process, here or under stock Lightning."""

import tempfile
from functools import partial
from pathlib import Path

import pytest
import torch
from beside_one import results, words
from lightning.pytorch import Trainer, seed_everything
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.trainer.connectors import data_connector

import warm
from forking import fork

RIGHT, SAYS = "Right: equals one process", "Runs on, and says that it depends on the devices"
STOPS, FAILS = "Stops with the cause", "Fails without the cause, or hangs"
WRONG = "Finishes with a wrong result, silently"


def ours(module, folder, ranks):
    step = [f"run.batches_per_step={2 if module().automatic_optimization else ranks}"]
    code, output = warm.run_command("train", *words(module, ranks, *step), f"run.dir={folder}")
    return code, output, None if code else (results(folder), warm.checkpoint(folder)["state_dict"])


def log_synced(log, *arguments, **options):
    log(*arguments, **options | {"sync_dist": not options.get("rank_zero_only")})


def unshuffled(make, loader, shuffle, **options):
    return make(loader, False, **options)


def stock(module, folder, ranks):
    def main():
        torch.set_num_threads(1)
        seed_everything(0)
        model = module()
        model.log = partial(log_synced, model.log)
        data_connector._get_distributed_sampler = partial(
            unshuffled, data_connector._get_distributed_sampler
        )
        trainer = Trainer(
            accelerator="cpu",
            strategy="ddp_fork" if ranks > 1 else "auto",
            devices=ranks,
            accumulate_grad_batches=2 // ranks if model.automatic_optimization else 1,
            max_epochs=2,
            log_every_n_steps=2,
            default_root_dir=folder,
            logger=CSVLogger(folder, name="", version=""),
        )
        trainer.fit(model)
        return 0

    with tempfile.TemporaryFile() as log:
        code = warm.wait(fork(main, log.fileno(), log.fileno()), deadline=20)
        log.seek(0)
        if code:
            return code, f"It ends with {code}. {log.read().decode()}", None
    saved = next(Path(folder).rglob("*.ckpt"))
    return code, "", (results(folder), torch.load(saved, weights_only=False)["state_dict"])


def difference(found, expected):
    ((logged, files), weights), ((their_logged, their_files), their_weights) = found, expected
    for key in logged | their_logged:
        if logged.get(key) != pytest.approx(their_logged.get(key), abs=1e-4, nan_ok=True):
            return f"{key} is {logged.get(key)} for {their_logged.get(key)}"
    try:
        torch.testing.assert_close(weights, their_weights, rtol=1e-5, atol=1e-5, equal_nan=True)
    except AssertionError as error:
        return " ".join(str(error).split())[-200:]
    return next((it for it in files | their_files if files.get(it) != their_files.get(it)), None)


def outcome(run, module):
    name = f"{run.__name__}-{module.__name__}"
    code, output, expected = run(module, f"{name}-1", 1)
    assert not code, output
    code, output, found = run(module, f"{name}-2", 2)
    if code:
        error = output.partition("error: ")[2]
        has_cause = "try: " in error and "Traceback" not in error and "wait for each" not in error
        return STOPS if has_cause else FAILS, error[-1500:]
    alarms = [it for it in output.splitlines() if "depends on the n" in it or "warning: " in it]
    if apart := difference(found, expected):
        return SAYS if alarms else WRONG, f"{apart} {alarms}"
    return RIGHT, " ".join(alarms)
