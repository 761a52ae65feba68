model:
  _target_: groundrod.tasks.starter.Model
  lr: 0.01

data:
  _target_: groundrod.tasks.starter.Data
  batch_size: 32

run:
  monitor: val/loss
