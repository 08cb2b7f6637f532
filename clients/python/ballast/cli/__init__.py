"""The `ballast` command."""

import os
import sys

from ballast._errors import Error
from ballast._terminal import printable
from ballast.cli import _models, _pull, _status, _top, _weights, _workspaces
from ballast.cli._app import make_app

_app = make_app(
    _status.status,
    _top.top,
    _workspaces.workspaces,
    _pull.pull,
    _weights.load,
    _weights.upload,
    _weights.ls,
    _weights.rm,
    _weights.pin,
    _weights.unpin,
    _weights.prefetch,
    _weights.evict,
    _models.chat,
    _models.generate,
    _models.profile,
)


def main() -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # Its log would repeat our message.
    try:
        _app(prog_name="ballast")
    except (Error, OSError, ImportError) as error:
        sys.exit(f"ballast: {printable(str(error))}")
