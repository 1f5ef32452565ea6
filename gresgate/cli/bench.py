"""The benchmarks."""

from typing import Annotated

import typer

from gresgate.cli.running import Format, Output, emit

app = typer.Typer(help="Measure gresgate beside its baselines.", no_args_is_help=True)


@app.command()
def pack(
    seeds: Annotated[int, typer.Option(min=1, help="Runs for each mix and load.")] = 3,
    first_seed: Annotated[int, typer.Option(min=0)] = 0,
    requests: Annotated[int, typer.Option(min=1000, help="Requests a run.")] = 20_000,
    output: Output = Format.TEXT,
) -> None:
    """Replay seeded slice requests on 64 H100s, and report the share of slots that is turned away."""

    from gresgate.lab.bench import pack as bench

    report = bench.measure(range(first_seed, first_seed + seeds), requests)
    emit(output, report, bench.table(report))
