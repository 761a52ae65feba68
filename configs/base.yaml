# Every run starts from these values. An experiment file, then the command line, override them.

model: null   # _target_: a LightningModule, with its arguments beside it
data: null    # _target_: a LightningDataModule; optional
callbacks: {} # NAME: {_target_: a Callback, with its arguments}

trainer:      # any argument of lightning.Trainer
  accelerator: auto
  strategy: auto
  devices: auto
  max_epochs: 3

# docs/config.md lists the keys of run, hogwild and wandb. Set one here to change it for every run.
wandb:
  project: groundrod
  entity: null
