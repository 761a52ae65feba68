model:
  _target_: $package.tasks.$name.Model
  name: null # such as distilbert/distilgpt2, or a folder; null is a small decoder of bytes
  context: 64 # the tokens of a row
  warmup_steps: 20

data:
  _target_: $package.tasks.$name.Data
  path: null # your text file, or a folder of them; null is the sample beside the task's code
  batch_size: 16
  prompts: [The miller, "In the evening"] # for the report's samples, and for `predict`

trainer:
  max_steps: 300
  max_epochs: -1
  gradient_clip_val: 1.0
  log_every_n_steps: 10

run:
  monitor: val/loss
  validate_steps: 100
