"""What the server reports, as plain immutable records."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, TypeVar

from ballast._tensors import dtype_name
from ballast.v1 import compute_pb2, models_pb2, server_pb2, tensor_pb2, weights_pb2

_Record = TypeVar("_Record")


@dataclass(frozen=True)
class TensorType:
    dtype: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class WeightInfo:
    """One weight on one device. `ballast.v1.Weight` describes the fields."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    device: str
    size_bytes: int
    resident_bytes: int
    resident: bool
    pinned: bool
    restorable: bool
    generation: int
    path: str
    sha256: str
    version: str
    private: bool = False


class Loaded(list[WeightInfo]):
    """The weights of a file, as a list, with what else the file says.

    Attributes:
        metadata: The file's own keys and values.
        files: The configuration and tokenizer files beside a safetensors model, by name.
        skipped: Why each tensor of an unknown type was left out.
        settings_version, prefixes: As in `ballast.v1.LoadWeightsResponse`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.metadata: dict[str, Any] = {}
        self.files: dict[str, bytes] = {}
        self.skipped: dict[str, str] = {}
        self.settings_version = ""
        self.prefixes: list[str] = []

    @cached_property
    def documents(self) -> dict[str, str]:
        """Those of `files` that are text, such as "config.json"."""
        return {
            name: data.decode(json.detect_encoding(data), "replace")
            for name, data in self.files.items()
            if not name.endswith(".model")
        }


@dataclass(frozen=True)
class DeviceInfo:
    """`ballast.v1.Device` describes the fields."""

    name: str
    model: str
    total_bytes: int
    budget_bytes: int
    weight_bytes: int
    workspace_bytes: int
    scratch_bytes: int
    overhead_bytes: int
    weights: int
    workspaces: int


@dataclass(frozen=True)
class ServerInfo:
    address: str
    version: str
    devices: tuple[DeviceInfo, ...]
    dtypes: tuple[str, ...]
    """Those that it can hold."""
    formats: tuple[str, ...]
    """Those that Linear and Gather take."""
    ops: tuple[str, ...]
    limits: dict[str, float]


@dataclass(frozen=True)
class WorkspaceInfo:
    device: str
    length: int
    tensors: dict[str, TensorType]
    resident_bytes: int
    """On the device, with what it shares with others."""
    idle_timeout: float
    swapped_bytes: int
    """In host memory, until its next step."""


@dataclass(frozen=True)
class ModelInfo:
    """A published program, with its types as `Client.register` gives them."""

    name: str
    inputs: dict[str, TensorType]
    outputs: dict[str, TensorType]


@dataclass(frozen=True)
class OpTime:
    index: int
    op: str
    dtype: str
    seconds: float


@dataclass(frozen=True)
class Reply:
    """Where a computation ran, and how long it took there."""

    address: str
    device: str
    queue_seconds: float
    copy_seconds: float
    compute_seconds: float
    profile: tuple[OpTime, ...]
    """Empty unless the call had `profile=True`."""


def _record(kind: type[_Record], message: object, **converted: object) -> _Record:
    """A `kind` whose fields, other than the `converted`, are those of `message`."""
    names = (field.name for field in fields(kind))  # type: ignore[arg-type]
    copied = {name: getattr(message, name) for name in names if name not in converted}
    return kind(**copied, **converted)


def tensor_types(named: Iterable[tensor_pb2.NamedTensorType]) -> dict[str, TensorType]:
    return {t.name: TensorType(dtype_name(t.type.dtype), tuple(t.type.shape)) for t in named}


def weight_info(weight: weights_pb2.Weight) -> WeightInfo:
    kind = weight.type
    return _record(WeightInfo, weight, dtype=dtype_name(kind.dtype), shape=tuple(kind.shape))


def model_info(model: models_pb2.Model) -> ModelInfo:
    return ModelInfo(model.name, tensor_types(model.inputs), tensor_types(model.outputs))


def server_info(address: str, info: server_pb2.GetServerInfoResponse) -> ServerInfo:
    return ServerInfo(
        address=address,
        version=info.version,
        devices=tuple(_record(DeviceInfo, device) for device in info.devices),
        dtypes=tuple(dtype.name for dtype in info.dtypes),
        formats=tuple(dtype.name for dtype in info.dtypes if dtype.computable),
        ops=tuple(info.ops),
        limits=dict(sorted(info.limits.items())),
    )


def workspace_info(workspace: compute_pb2.Workspace) -> WorkspaceInfo:
    return _record(
        WorkspaceInfo,
        workspace,
        tensors=tensor_types(workspace.tensors),
        idle_timeout=workspace.idle_timeout.ToTimedelta().total_seconds(),
    )


def reply(address: str, header: compute_pb2.ReplyHeader) -> Reply:
    profile = tuple(_record(OpTime, op, dtype=dtype_name(op.dtype)) for op in header.profile)
    return _record(Reply, header.timing, address=address, device=header.device, profile=profile)
