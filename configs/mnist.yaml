model:
  _target_: groundrod.tasks.mnist.Classifier
  lr: 0.01

data:
  _target_: groundrod.tasks.mnist.MNISTData
  root: data
  source: auto
  batch_size: 64
  num_workers: auto

run:
  monitor: val/acc
  mode: max
