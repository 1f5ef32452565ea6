"""The commands. Each imports what it needs when it runs, so that `--help` is quick."""

import io
import os
import shlex
import sys

import typer

from gresgate.cli import bench, daemons, gpus, inspection, lab, maintenance, usage

app = typer.Typer(
    help="Gates Kubernetes pods on Slurm jobs and on MIG slices carved on demand.",
    no_args_is_help=True,
    context_settings={"help_option_names": ["-h", "--help"]},
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # importing its Markdown renderer takes longer than all else
)
app.command()(inspection.explain)
app.command()(inspection.status)
app.command()(usage.usage)
app.command()(inspection.doctor)
app.command()(gpus.drain)
app.command()(maintenance.pause)
app.command()(maintenance.resume)
app.command()(maintenance.uninstall)
app.command()(daemons.serve)
app.command()(daemons.agent)
app.command()(lab.demo)
app.add_typer(gpus.app, name="gpu")
app.add_typer(lab.app, name="lab")
app.add_typer(bench.app, name="bench")


@app.callback()
def _escape_what_the_locale_cannot_show() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def as_kubectl_plugin() -> None:
    app(prog_name="kubectl gresgate")


def complete_for_kubectl() -> None:
    """Prints shell completions. kubectl gives the words so far as arguments, and takes one candidate a line."""
    words = ["gresgate", *sys.argv[1:]]
    os.environ.update(_GRESGATE_COMPLETE="complete_bash", COMP_WORDS=shlex.join(words), COMP_CWORD=str(len(words) - 1))
    app(prog_name="gresgate")
