"""The command that describes the server."""

from ballast._terminal import size, table
from ballast.cli._app import Invocation


def status(run: Invocation) -> None:
    """Show the server's version, devices and memory."""
    info = run.client.info()
    headers = ["DEVICE", "MODEL", ">BUDGET", ">FREE", ">WEIGHTS", ">WORKSPACES", ">SCRATCH"]
    rows = [
        (
            d.name,
            d.model,
            size(d.budget_bytes),
            size(d.budget_bytes - d.weight_bytes - d.workspace_bytes - d.scratch_bytes),
            f"{size(d.weight_bytes)} in {d.weights}",
            f"{size(d.workspace_bytes)} in {d.workspaces}",
            size(d.scratch_bytes),
        )
        for d in info.devices
    ]
    run.report(info, f"ballastd {info.version} at {info.address}\n", table(headers, rows))
