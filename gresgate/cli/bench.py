"""The benchmarks."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from gresgate.cli.lab import in_lab
from gresgate.cli.running import Format, Output, emit, reporting
from gresgate.core.errors import Invalid

app = typer.Typer(help="Measure gresgate beside its baselines.", no_args_is_help=True)

_PODS_A_NODE = 16


class NodeChoice(StrEnum):
    FIRST = "first"
    FULLEST = "fullest"


@app.command()
def pack(
    seeds: Annotated[int, typer.Option(min=1, help="Runs for each mix and load.")] = 3,
    first_seed: Annotated[int, typer.Option(min=0)] = 0,
    requests: Annotated[int, typer.Option(min=1000, help="Requests a run.")] = 20_000,
    output: Output = Format.TEXT,
) -> None:
    """Replay seeded slice requests on 64 H100s, and report the share of slots that is turned away."""

    from gresgate.bench import pack as bench

    report = bench.measure(range(first_seed, first_seed + seeds), requests)
    emit(output, report, bench.table(report))


@app.command()
def share(
    trace: Annotated[
        Path | None,
        typer.Option(help="A CSV file of requests, or the output of `sacct --parsable2`.", show_default="generated"),
    ] = None,
    nodes: Annotated[int, typer.Option(min=1, max=1000, help="To replay it on.")] = 7,
    gpus_per_node: Annotated[int, typer.Option(min=1, max=16)] = 8,
    tenant: Annotated[
        list[str] | None, typer.Option(help="A user or account in sacct's output whose jobs count as pods. Repeat it.")
    ] = None,
    idle_seconds: Annotated[int, typer.Option(min=1, max=10**6, help="Before an empty loan is given back.")] = 60,
    switch_seconds: Annotated[int, typer.Option(min=0, max=10**6, help="To open a loan, and again to end it.")] = 10,
    node_choice: Annotated[NodeChoice, typer.Option(help="Slurm's, among the nodes with room.")] = NodeChoice.FULLEST,
    seed: Annotated[int, typer.Option(min=0, help="Of the generated trace.")] = 0,
    output: Output = Format.TEXT,
) -> None:
    """Replay GPU requests with nodes shared by node, by GPU and with MIG on demand, and report how long they wait."""
    from gresgate.bench.share.comparison import measure, table
    from gresgate.bench.share.replay import Site
    from gresgate.bench.share.trace import generate
    from gresgate.bench.share.trace_file import read_trace

    with reporting():
        if tenant and not trace:
            raise Invalid("--tenant needs --trace, with the output of sacct")
        requests = read_trace(trace, tenant or ()) if trace else generate(seed)
        report = measure(requests, Site(nodes, gpus_per_node, idle_seconds, switch_seconds, node_choice))
    emit(output, report, table(report))


Rounds = Annotated[int, typer.Option(min=1, help="Turns for each contender.")]


@app.command()
def schedule(
    nodes: Annotated[int, typer.Option(min=1, max=5000, help="Of 8 GPUs each.")] = 100,
    pods: Annotated[int | None, typer.Option(min=1, help="In a burst.", show_default="8 a node, up to 500")] = None,
    rounds: Rounds = 3,
    seconds: Annotated[float, typer.Option(min=1, help="The longest that a burst is timed for.")] = 60,
    output: Output = Format.TEXT,
) -> None:
    """Measure create-to-running, and create-to-bound beside DRA's partitionable devices and a no-op service."""
    with in_lab():
        from gresgate.bench import figures, schedule

        if pods and pods > _PODS_A_NODE * nodes:
            raise Invalid(f"{nodes} node(s) hold only {_PODS_A_NODE * nodes} pods of the mix")
        pods = pods or min(500, _PODS_A_NODE * nodes // 2)  # the peer packs too loosely for more
        report = schedule.measure(nodes, pods, rounds, seconds, _say)
    emit(output, report, figures.table(report))


@app.command()
def slurm(
    jobs: Annotated[int, typer.Option(min=0, max=40_000, help="In Slurm's queue meanwhile.")] = 5000,
    samples: Annotated[int, typer.Option(min=1, help="Pods to time.")] = 40,
    sweep: Annotated[int, typer.Option(min=1, max=5000, help="Pods to submit at once, beside sbatch.")] = 1000,
    seconds: Annotated[float, typer.Option(min=1, help="For which the load at rest is measured.")] = 60,
    poll_seconds: Annotated[float | None, typer.Option(min=0.05, help="Sets slurm.pollSeconds.")] = None,
    rounds: Rounds = 3,
    output: Output = Format.TEXT,
) -> None:
    """Measure how fast pods follow their jobs on real Slurm, and how often Slurm is asked. It needs root."""
    with in_lab():
        from gresgate.bench import figures, slurm

        report = slurm.measure(jobs, samples, _say, sweep, seconds, poll_seconds, rounds)
    emit(output, report, figures.table(report))


@app.command()
def loans(
    samples: Annotated[int, typer.Option(min=1, help="Loans to time.")] = 40,
    pods: Annotated[int, typer.Option(min=1, help="Pods to time on a loan, and as many on a carved node.")] = 40,
    output: Output = Format.TEXT,
) -> None:
    """Measure how fast a GPU is borrowed from real Slurm and given back, and a slice on a loan. It needs root."""
    with in_lab():
        from gresgate.bench import figures, loans

        report = loans.measure(samples, pods, _say)
    emit(output, report, figures.table(report))


@app.command()
def scale(
    nodes: Annotated[int, typer.Option(min=10, max=10_000, help="Each has 8 pods, and 2 more wait.")] = 5000,
    rounds: Rounds = 3,
    seconds: Annotated[float, typer.Option(min=1, help="How long to watch it at rest, and under churn.")] = 30,
    uniform: Annotated[bool, typer.Option("--uniform", help="Make all pods alike, as the first release did.")] = False,
    output: Output = Format.TEXT,
) -> None:
    """Measure CPU, memory, stalls and the time to sync in a large, full cluster."""
    with in_lab():
        from gresgate.bench import figures, scale

        report = scale.measure(nodes, rounds, seconds, _say, uniform)
    emit(output, report, figures.table(report))


@app.command()
def soak(
    seconds: Annotated[float, typer.Option(min=30, help="Of churn.")] = 3600,
    seed: Annotated[int, typer.Option(min=0, help="Of the pods' sizes, and of the agents that are killed.")] = 0,
    output: Output = Format.TEXT,
) -> None:
    """Run churn with kills, and exit with 1 if anything is doubled or leaked, or grows. It needs root."""
    with in_lab():
        from gresgate.bench import figures, soak

        report = soak.measure(seconds, seed, _say)
    emit(output, report, figures.table(report))
    raise typer.Exit(0 if soak.has_passed(report) else 1)


def _say(progress: str) -> None:
    typer.echo(progress, err=True)
