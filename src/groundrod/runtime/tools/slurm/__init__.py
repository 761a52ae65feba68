"""`submit` and `cancel`: runs and trials as jobs of SLURM."""
