model:
  _target_: groundrod.tasks.a3c.A3C
  env_id: ${data.env_id}
  env_options: ${data.env_options}
  hidden: 256
  crops:
    ALE/Pong-v5: [0.17, 0.93] # the court, without the score
  image_norm: true
  lr: 1e-3
  value_weight: 2
  gamma: 0.98
  entropy_weight: 0.04 # with less, some runs stop exploring at about a draw
  clip_rewards: true
  target_return: 20

data:
  _target_: groundrod.tasks.a3c.Environments
  env_id: ALE/Pong-v5
  env_options:
    repeat_action_probability: 0 # no sticky actions, as in the paper
    img_width: 40 # a quarter of the screen's, which is far quicker to scale to than 42
    stack_num: 3
    maxpool: false # nothing flickers in Pong; set it to true for another game
  rollout_steps: 6
  total_steps: 10_000_000
  eval_every: 100_000
  eval_episodes: 6
  eval_batch_size: 3 # so each of two workers plays three
  eval_max_steps: 3000 # a won game is shorter, but a greedy rally can go on for ever
  test_episodes: 20

callbacks:
  average: # evaluations play the average of the last 20,000 steps' weights, which is far steadier
    _target_: lightning.pytorch.callbacks.EMAWeightAveraging
    decay: 0.95
    update_every_n_steps: 5

trainer:
  strategy: hogwild
  max_time: {minutes: 55}
  max_epochs: -1 # data.total_steps is the budget
  gradient_clip_val: 0.5
  num_sanity_val_steps: 0

run:
  monitor: eval/return
  mode: max
