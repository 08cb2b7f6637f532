"""Tables and progress bars. What came from a server or a file is shown as text, never obeyed."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich import progress
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from ballast._weights import Progress

_UNBOUNDED_WIDTH = 1 << 14


def printable(text: str, allowed: str = "") -> str:
    """`text` with its control characters, other than the `allowed`, spelled out."""
    return "".join(c if c.isprintable() or c in allowed else ascii(c)[1:-1] for c in text)


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.{0 if unit == 'B' else 1}f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def seconds(value: float) -> str:
    if value < 1e-3:
        return f"{value * 1e6:.1f} us"
    return f"{value * 1e3:.2f} ms" if value < 1 else f"{value:.2f} s"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """A header that starts with ">" is that of a column aligned to the right."""
    columns = [
        Column(h.lstrip(">"), justify="right" if h[:1] == ">" else "left", overflow="fold")
        for h in headers
    ]
    result = Table(*columns, box=None, pad_edge=False, header_style="bold")
    for row in rows:
        result.add_row(*(Text(printable(str(cell))) for cell in row))
    return result


def show(content: Table | str) -> None:
    console = Console()
    if not console.is_terminal:
        console.width = _UNBOUNDED_WIDTH  # A pipe gets one row a line.
    console.print(Text(printable(content, "\n")) if isinstance(content, str) else content)


@contextmanager
def progress_bar(label: str, *, of_bytes: bool = True) -> Iterator[Progress]:
    """A bar on standard error, if that is a terminal, which vanishes when done."""
    console = Console(stderr=True)
    in_bytes = progress.DownloadColumn(binary_units=True), progress.TransferSpeedColumn()
    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        *(in_bytes if of_bytes else [progress.MofNCompleteColumn()]),
        progress.TimeRemainingColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    ) as bar:
        task = bar.add_task(printable(label), total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
