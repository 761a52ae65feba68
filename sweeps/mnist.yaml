# Here: make sweep FILE=sweeps/mnist.yaml. With an account: wandb sweep sweeps/mnist.yaml
method: random
run_cap: 6
metric: {name: val/acc, goal: maximize}
command: ["${env}", "${interpreter}", -m, groundrod, train, mnist, "${args_no_hyphens}"]
parameters:
  model.lr: {distribution: log_uniform_values, min: 0.001, max: 0.03}
  data.batch_size: {values: [32, 64, 128]}
  trainer.max_epochs: {value: 1}
