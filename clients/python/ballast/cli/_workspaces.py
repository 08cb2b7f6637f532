"""The command that lists and closes workspaces."""

from typing import Annotated

import typer

from ballast._terminal import counted, size, table
from ballast.cli._app import Invocation


def workspaces(
    run: Invocation,
    close: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="Close it instead. May be repeated.")
    ] = None,
) -> None:
    """List every client's workspaces, or close some."""
    if close:
        for workspace in close:
            run.client.close_workspace(workspace)
        run.report({"count": len(close)}, f"Closed {counted(len(close), 'workspace')}")
        return
    found = run.client.workspaces()
    rows = [
        (
            w.id,
            w.address,
            w.device,
            w.length,
            size(w.resident_bytes),
            size(w.swapped_bytes),
            f"{w.idle_seconds:.0f} s",
            f"{w.client} (gone)" if w.abandoned else w.client,
        )
        for w in found
    ]
    headers = ["ID", "SERVER", "DEVICE", ">TOKENS", ">SIZE", ">SWAPPED", ">IDLE", "CLIENT"]
    summary = f"{counted(len(found), 'workspace')}, {size(sum(w.resident_bytes for w in found))}"
    run.report(found, table(headers, rows), "\n" + summary)
