"""A grid of studies: run here or on Slurm, and compared in one report."""
