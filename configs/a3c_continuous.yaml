# For any environment with continuous actions: change data.env_id, and nothing else.
model:
  _target_: groundrod.tasks.a3c.A3C
  env_id: ${data.env_id}
  env_options: ${data.env_options}
  lr: 1e-3
  critic_lr: 3e-3
  relu_critic: true
  betas: [0.5, 0.99] # a short memory, as the policy's gradient soon goes stale
  centre_advantages: true
  gamma: 0.98
  gae_lambda: 0.9
  entropy_weight: 0

data:
  _target_: groundrod.tasks.a3c.Environments
  env_id: Pendulum-v1
  env_options: {}
  rollout_steps: 8
  total_steps: 600_000
  eval_every: 50_000
  eval_episodes: 8
  test_episodes: 20

trainer:
  strategy: hogwild
  accelerator: cpu # too small a network to gain from a GPU
  max_epochs: -1 # data.total_steps is the budget
  gradient_clip_val: 0.5
  num_sanity_val_steps: 0

run:
  monitor: eval/return
  mode: max
