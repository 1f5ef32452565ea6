"""How every command runs and fails."""

import asyncio
import json
import logging
import signal
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from enum import StrEnum
from typing import Annotated, Any, TypeVar

import typer

from gresgate.core.errors import Invalid

_T = TypeVar("_T")


class Format(StrEnum):
    TEXT = "text"
    JSON = "json"
    YAML = "yaml"


Output = Annotated[Format, typer.Option("--output", "-o", help="The format of the report.")]


def emit(output: Format, report: object, text: object) -> None:
    """Prints the report in the chosen format.

    `text` is a string, or anything that rich can draw. Colour is used only on a terminal.
    """
    import msgspec

    if output is Format.JSON:
        typer.echo(json.dumps(msgspec.to_builtins(report), indent=2))
    elif output is Format.YAML:
        typer.echo(msgspec.yaml.encode(report).decode(), nl=False)
    else:
        from rich.console import Console

        console = Console(highlight=False, markup=False, emoji=False)
        console.width = console.width if console.is_terminal else 200
        console.print(text, soft_wrap=isinstance(text, str))


@contextmanager
def reporting(*expected: type[Exception]) -> Iterator[None]:
    """Turns an error that a user can cause or mend into one line and an exit code, with no traceback."""
    mendable: tuple[type[Exception], ...] = (Invalid, *expected)
    try:
        yield
    except mendable as error:
        typer.echo(f"gresgate: {error}", err=True)
        raise typer.Exit(2 if isinstance(error, Invalid) else 1) from None


def run(main: Coroutine[Any, Any, _T]) -> _T:
    """Runs `main`. SIGINT, SIGTERM and SIGHUP cancel it only once, so that its clean-up is not cut short."""
    import uvloop

    async def until_signalled() -> _T:
        task = asyncio.ensure_future(main)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, lambda: task.cancelling() or task.cancel())
        return await task

    return uvloop.run(until_signalled())


def run_daemon(main: Coroutine[Any, Any, None]) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonLines())
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.getLogger("gresgate").setLevel(logging.INFO)
    with suppress(asyncio.CancelledError):
        run(main)


class _JsonLines(logging.Formatter):
    """Logs one JSON object a line, so that users' text cannot forge an entry."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        return json.dumps(entry | ({"error": self.formatException(record.exc_info)} if record.exc_info else {}))
