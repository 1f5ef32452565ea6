"""Slurm, behind one interface."""
