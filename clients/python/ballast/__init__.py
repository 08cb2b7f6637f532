"""The client of Ballast, which keeps quantized weights resident on GPUs. Start with `Client`."""

from ballast import models
from ballast._client import Client
from ballast._connection import Tls
from ballast._errors import Error, WorkspaceLostError
from ballast._op import Kept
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
from ballast._shapes import SEQUENCES, TOKENS, Size
from ballast._value import Value
from ballast._version import __version__
from ballast._workspace import ListedWorkspace, Workspace

__all__ = [
    "SEQUENCES",
    "TOKENS",
    "Client",
    "DeviceInfo",
    "Error",
    "Kept",
    "ListedWorkspace",
    "Loaded",
    "ModelInfo",
    "OpTime",
    "Program",
    "Reply",
    "ServerInfo",
    "Size",
    "TensorType",
    "Tls",
    "Value",
    "WeightInfo",
    "Workspace",
    "WorkspaceInfo",
    "WorkspaceLostError",
    "__version__",
    "models",
]
