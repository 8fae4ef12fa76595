"""Runs a sweep's jobs: on this machine, through a Hydra launcher, or on Slurm."""
