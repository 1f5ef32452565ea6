"""Runs the command line as `python -m gresgate`."""

from gresgate.cli import app

app(prog_name="gresgate")
