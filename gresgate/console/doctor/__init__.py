"""Read-only checks of a cluster and its Slurm, before or after gresgate is installed."""
