model:
  _target_: groundrod.tasks.mnist.Classifier
  lr: 0.005

data:
  _target_: groundrod.tasks.mnist.MNISTData
  root: data
  source: auto
  batch_size: 64
  num_workers: auto

trainer:
  strategy: hogwild
  max_epochs: 2

run:
  monitor: val/acc
  mode: max
