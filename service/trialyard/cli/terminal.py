"""Printing. Names and messages come from tasks and agents, so they are never markup or escape codes."""

import io
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TextIO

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


def tolerant(stream: TextIO, on_error: Callable[[OSError], None]) -> TextIO:
    """The same stream, but what cannot be written, as to a terminal that has been closed, is dropped."""
    file = io.BufferedWriter(_TolerantFile(stream.fileno(), on_error))
    return io.TextIOWrapper(file, stream.encoding, stream.errors, line_buffering=True)


def printable(text: str) -> str:
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def tell(message: str) -> None:
    """To stderr, so that stdout holds only the result."""
    print(printable(message), file=sys.stderr, flush=True)


def warn(warnings: Sequence[object]) -> None:
    for warning in warnings[:_WARNINGS_SHOWN]:
        tell(f"warning: {warning}")
    if len(warnings) > _WARNINGS_SHOWN:
        tell(f"warning: and {len(warnings) - _WARNINGS_SHOWN:,} more")


def console(*, stderr: bool = False) -> "Console":
    from rich.console import Console

    on_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    width = None if on_terminal else _UNWRAPPED_WIDTH
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, width=width)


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
