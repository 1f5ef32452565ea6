"""Puts an admin's edits of the tenants and of the Slurm token in force while the service runs."""
