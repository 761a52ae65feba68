model:
  _target_: groundrod.tasks.a3c.A3C
  env_id: ${data.env_id}
  env_options: ${data.env_options}
  target_return: 500

data:
  _target_: groundrod.tasks.a3c.Environments
  env_id: CartPole-v1
  env_options: {}
  total_steps: 300_000
  eval_every: 5000

trainer:
  strategy: hogwild
  accelerator: cpu # too small a network to gain from a GPU
  max_epochs: -1 # data.total_steps is the budget
  gradient_clip_val: 0.5
  num_sanity_val_steps: 0

run:
  monitor: eval/return
  mode: max
