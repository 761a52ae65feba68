# Every run starts from these values. An experiment file, then the command line, override them.

model: null   # _target_: a LightningModule, with its arguments beside it
data: null    # _target_: a LightningDataModule; optional
callbacks: {} # NAME: {_target_: a Callback, with its arguments}

trainer:      # any argument of lightning.Trainer
  accelerator: auto
  strategy: auto
  devices: auto
  max_epochs: 3

hogwild:      # when trainer.strategy is hogwild
  replicas: auto        # each worker computes on its own copy: always on a GPU; true: on the CPU too
  optimizer_state: auto # shared or private; auto shares what can be shared
  start_method: auto    # fork where that is safe, else spawn

run:
  dir: null     # default: runs/<time>-<config>
  seed: 0
  monitor: null # the metric that picks best.ckpt
  mode: min     # whether its min or its max is best
  threads: auto # compute threads per process
  cpus: auto    # how many CPUs the plan may use
  tensorboard: false # also log to tensorboard/ in the run's folder
  compile: false # true, or a mode of torch.compile
  resume: never  # auto: continue run.dir if it holds a run
  init_from: null # a run folder or checkpoint whose weights start this run
  checkpoint_every: 300 # seconds between saves of last.ckpt, which each epoch's end saves too
  stall_timeout: 600    # seconds without progress that end the run; null: never

wandb:
  mode: auto    # online if logged in and reachable, else offline; or online, offline, disabled
  project: groundrod
  entity: null
  name: null    # default: the run folder's name
  group: null
  tags: []
  log_model: false # keep the best checkpoint as an artifact
