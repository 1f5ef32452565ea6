"""Slurm's jobs and nodes, and what they mean for pods."""
