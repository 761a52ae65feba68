"""Train one of the plain modules with nothing but Lightning, as the control."""

import sys

from lightning.pytorch import Trainer, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint

import plain_modules

if __name__ == "__main__":
    module, strategy, devices, epochs, monitor, accumulated = sys.argv[1:]
    seed_everything(0, workers=True)
    Trainer(
        accelerator="cpu",
        strategy=strategy,
        devices=int(devices),
        max_epochs=int(epochs),
        accumulate_grad_batches=int(accumulated),
        callbacks=[ModelCheckpoint(monitor=monitor or None)],
        enable_progress_bar=False,
    ).fit(getattr(plain_modules, module)())
