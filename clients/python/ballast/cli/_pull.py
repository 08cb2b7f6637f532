"""The command that fetches a model."""

from pathlib import Path
from typing import Annotated

import typer

from ballast import _pull
from ballast._terminal import counted, size
from ballast.cli._app import Invocation


def pull(
    run: Invocation,
    name: Annotated[str, typer.Argument(help="On the Hugging Face Hub, such as Qwen/Qwen3-0.6B.")],
    weights_root: Annotated[
        Path,
        typer.Option(
            "--weights-root",
            "--weights_root",
            help="The folder on this machine that the server reads.",
            envvar="BALLAST_WEIGHTS_ROOT",
        ),
    ] = Path("models"),
    revision: Annotated[str | None, typer.Option(help="A branch, a tag or a commit.")] = None,
    file: Annotated[
        str | None, typer.Option(help="Part of a GGUF file's name, such as q4_k_m.")
    ] = None,
) -> None:
    """Fetch a model from the Hugging Face Hub into a weights root. It needs no server."""
    root = weights_root.expanduser()
    pulled = _pull.pull(name, root, revision, file)
    contents = f"{counted(len(pulled.files), 'file')}, {size(pulled.size_bytes)}"
    done = "Pulled into" if pulled.fetched_bytes else "Up to date in"
    run.report(
        pulled,
        f"{done} {pulled.folder}: {contents}",
        f"A server with --weights_root={root} opens it as {pulled.model}",
    )
