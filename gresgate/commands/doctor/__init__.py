"""Checks of a cluster and its Slurm, before or after gresgate is installed. They leave nothing behind."""
