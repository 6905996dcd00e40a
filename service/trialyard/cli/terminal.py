"""Prints to the terminal. Names and messages come from tasks and agents, so none is taken for markup or escapes."""

import io
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any, TextIO

from pydantic import BaseModel

from trialyard.domain.resources import Page

if TYPE_CHECKING:
    from rich.console import Console

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_UNWRAPPED_WIDTH = 10_000
_WARNINGS_SHOWN = 10


class _TolerantFile(io.FileIO):
    def __init__(self, descriptor: int, on_error: Callable[[OSError], None]) -> None:
        super().__init__(descriptor, "w", closefd=False)
        self._on_error = on_error

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            self._on_error(error)
            return len(data)


def ignoring_write_errors(stream: TextIO, on_error: Callable[[OSError], None]) -> TextIO:
    """Wrap a stream so that it drops what cannot be written, as to a terminal that has been closed."""
    file = io.BufferedWriter(_TolerantFile(stream.fileno(), on_error))
    return io.TextIOWrapper(file, stream.encoding, stream.errors, line_buffering=True)


def printable(text: str) -> str:
    """Escape the control characters in a text."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def eprint(message: str) -> None:
    """Print to stderr, so that stdout holds only the result."""
    print(printable(message), file=sys.stderr, flush=True)


def warn(warnings: Sequence[object]) -> None:
    for warning in warnings[:_WARNINGS_SHOWN]:
        eprint(f"warning: {warning}")
    if len(warnings) > _WARNINGS_SHOWN:
        eprint(f"warning: and {len(warnings) - _WARNINGS_SHOWN:,} more")


def console(*, stderr: bool = False) -> "Console":
    from rich.console import Console

    on_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    width = None if on_terminal else _UNWRAPPED_WIDTH
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, width=width)


def format_time(time: datetime) -> str:
    return f"{time.astimezone():%Y-%m-%d %H:%M}"


def print_json(result: BaseModel | Sequence[BaseModel]) -> None:
    """Print a result as the API would return it. A list becomes one page."""
    document = result if isinstance(result, BaseModel) else Page[Any](items=list(result), next=None)
    print(document.model_dump_json(indent=2))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], *, numbers: Sequence[str] = ()) -> None:
    from rich.table import Table

    table = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        table.add_column(heading, justify="right" if heading in numbers else "left", overflow="fold")
    for row in rows:
        table.add_row(*(printable(str(cell)) for cell in row))
    out = console()
    with out.capture() as captured:
        out.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))
