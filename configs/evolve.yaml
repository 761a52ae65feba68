model:
  _target_: groundrod.tasks.evolve.Evolution
  coefficients: ${data.coefficients}
  population: ${data.population}
  seed: ${run.seed}

data:
  _target_: groundrod.tasks.evolve.Choices
  coefficients: 3 # random ones; this makes 10 parameters
  population: 60
  num_workers: auto
  seed: ${run.seed}

trainer:
  max_epochs: 150 # generations

run:
  monitor: best/nll
