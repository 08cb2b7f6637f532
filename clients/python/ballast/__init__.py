"""The client of Ballast, which keeps quantized weights resident on GPUs. Start with `Client`."""

import importlib
from typing import TYPE_CHECKING

from ballast import models
from ballast._client import Client
from ballast._errors import Error, WorkspaceLostError
from ballast._op import Kept, Sampling
from ballast._program import Program
from ballast._records import (
    DeviceInfo,
    Loaded,
    ModelInfo,
    OpTime,
    Reply,
    ServerInfo,
    TensorType,
    WeightInfo,
    WorkspaceInfo,
)
from ballast._route import Tls
from ballast._shapes import SEQUENCES, TOKENS, Size
from ballast._stepping import Loop, Step, run_steps
from ballast._value import Value
from ballast._version import __version__
from ballast._workspace import ListedWorkspace, Workspace

if TYPE_CHECKING:
    from ballast import aio
else:

    def __getattr__(name: str) -> object:
        if name == "aio":  # Only those who use it need its libraries loaded.
            return importlib.import_module("ballast.aio")
        raise AttributeError(f"module 'ballast' has no attribute {name!r}")


__all__ = [
    "SEQUENCES",
    "TOKENS",
    "Client",
    "DeviceInfo",
    "Error",
    "Kept",
    "ListedWorkspace",
    "Loaded",
    "Loop",
    "ModelInfo",
    "OpTime",
    "Program",
    "Reply",
    "Sampling",
    "ServerInfo",
    "Size",
    "Step",
    "TensorType",
    "Tls",
    "Value",
    "WeightInfo",
    "Workspace",
    "WorkspaceInfo",
    "WorkspaceLostError",
    "__version__",
    "aio",
    "models",
    "run_steps",
]
