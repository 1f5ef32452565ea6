"""The commands. Each imports what it needs when it runs, so that `--help` is quick."""

import typer

from gresgate.cli import bench, daemons, lab, maintenance

app = typer.Typer(
    help="Gates Kubernetes pods on Slurm jobs and on MIG slices carved on demand.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
app.command()(daemons.serve)
app.command()(daemons.agent)
app.command()(maintenance.pause)
app.command()(maintenance.resume)
app.command()(maintenance.uninstall)
app.command()(lab.demo)
app.add_typer(lab.app, name="lab")
app.add_typer(bench.app, name="bench")
