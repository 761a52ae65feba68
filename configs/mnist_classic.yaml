# The network of most MNIST tutorials. It is here to compare speeds; mnist.yaml learns better.
model:
  _target_: groundrod.tasks.mnist.Classic
  lr: 0.01

data:
  _target_: groundrod.tasks.mnist.MNISTData
  root: data
  source: auto
  batch_size: 64
  num_workers: auto

trainer:
  strategy: hogwild

run:
  monitor: val/acc
  mode: max
