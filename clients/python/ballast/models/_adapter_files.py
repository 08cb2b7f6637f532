"""Reads a LoRA adapter from this machine's disk, from the server's, or from memory."""

from __future__ import annotations

import json
import os
import re
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import gguf
import numpy as np
import safetensors
from numpy.typing import NDArray

from ballast import _tensors
from ballast._errors import Error, invalid
from ballast.models._file import ModelFile, Place, unsupported
from ballast.v1 import weights_pb2

AdapterSource: TypeAlias = "str | os.PathLike[str] | Mapping[str, _tensors.Array]"

CONFIG = "adapter_config.json"
_TENSORS = "adapter_model.safetensors"
_FLOATS = ("f32", "f16", "bf16")


class AdapterFiles(NamedTuple):
    name: str
    """For errors."""
    is_gguf: bool
    settings: Mapping[str, Any]
    """A GGUF file's keys, or PEFT's config."""
    tensors: Mapping[str, NDArray[Any]]
    """Floats that nothing else refers to."""


def read_adapter(source: AdapterSource, config: object, place: Place) -> AdapterFiles:
    """A path is this machine's if it exists here, and otherwise the server's."""
    if isinstance(source, Mapping):
        if config is None:
            raise invalid("an adapter's tensors need its config, with at least r and lora_alpha")
        tensors = {name: np.array(_tensors.as_numpy(data)) for name, data in source.items()}
        files = AdapterFiles("the adapter", False, _plain(config), tensors)
    elif not isinstance(source, str | os.PathLike):
        raise invalid(f"an adapter is a path or a dict of tensors, not a {type(source).__name__}")
    elif config is not None:
        raise invalid(f"config goes with tensors in memory, and {os.fspath(source)} has its own")
    elif Path(source).exists():
        files = _read_here(Path(source))
    else:
        files = _read_there(os.fspath(source), place)
    for name, tensor in files.tensors.items():
        if _tensors.dtype_of(tensor) not in _FLOATS:
            raise unsupported(f"{name} of {files.name} is {tensor.dtype}, not f32, f16 or bf16")
    return files


def _plain(config: Any) -> Any:
    """As adapter_config.json would have it, from a `peft.LoraConfig` or a dict."""
    values = config if isinstance(config, Mapping) else getattr(config, "to_dict", lambda: None)()
    if not isinstance(values, Mapping):
        raise invalid(f"config is a {type(config).__name__}, not a dict or a peft.LoraConfig")
    return json.loads(json.dumps(dict(values), default=_plain_value))


def _plain_value(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    return sorted(value) if isinstance(value, set | frozenset) else repr(value)


def _read_here(path: Path) -> AdapterFiles:
    try:
        if path.is_dir() and not (path / CONFIG).exists():
            found = [*path.glob("*.gguf")]
            path = found[0] if len(found) == 1 else path
        if path.is_dir() or path.name == CONFIG or path.suffix in (".safetensors", ".bin"):
            return _read_peft(path)
        return _read_gguf(path)
    except OSError as error:
        raise invalid(f"the adapter {path} cannot be read: {error}") from None


def _read_peft(path: Path) -> AdapterFiles:
    folder = path if path.is_dir() else path.parent
    file = path if path.suffix == ".safetensors" and path != folder else folder / _TENSORS
    if not file.exists() and (folder / "adapter_model.bin").exists():
        how = "save it with safe_serialization=True, or pass its tensors"
        raise unsupported(f"adapter_model.bin of {folder} is a pickle, which is never run: {how}")
    try:
        config = json.loads((folder / CONFIG).read_bytes())
    except (ValueError, RecursionError) as error:
        raise invalid(f"{CONFIG} of {folder} is not JSON: {error}") from None
    try:
        stored = safetensors.deserialize(file.read_bytes())
    except safetensors.SafetensorError as error:
        raise invalid(f"{file} is damaged, or is not a safetensors file: {error}") from None
    tensors = {}
    for name, tensor in sorted(stored):
        if (dtype := tensor["dtype"].lower()) not in _FLOATS:
            raise unsupported(f"{name} of {folder} is {dtype}, not f32, f16 or bf16")
        tensors[name] = _values(tensor["data"], dtype, tensor["shape"])
    return AdapterFiles(str(folder), False, config, tensors)


def _read_gguf(path: Path) -> AdapterFiles:
    try:
        reader = gguf.GGUFReader(path)
        keys = {k: v.contents() for k, v in reader.fields.items() if re.match("general|adapter", k)}
        if "adapter.type" not in keys:
            raise _no_adapter(path)
        tensors = {
            each.name: _values(each.data, each.tensor_type.name.lower(), each.shape[::-1].tolist())
            for each in reader.tensors
        }
    except (ValueError, LookupError, NotImplementedError) as error:
        raise invalid(f"{path} is damaged, or is not a GGUF file: {error}") from None
    if reader.byte_order != "I":
        raise unsupported(f"{path} is big-endian")
    return AdapterFiles(str(path), True, keys, tensors)


def _no_adapter(path: object) -> Error:
    return invalid(f"{path} is no adapter: it has neither {CONFIG} nor the key adapter.type")


def _values(data: Any, dtype: str, shape: list[int]) -> NDArray[Any]:
    if dtype in _tensors.NUMPY_DTYPES:
        return np.frombuffer(data, _tensors.NUMPY_DTYPES[dtype]).reshape(shape).copy()
    return np.reshape(gguf.dequantize(data, gguf.GGMLQuantizationType[dtype.upper()]), shape)


def _read_there(path: str, place: Place) -> AdapterFiles:
    client, device = place
    try:
        file = ModelFile(client, path, device=device)
    except Error as error:
        message = f"{path} is not on this machine, and the server says: {error.message}"
        raise Error(error.code, message, error.reason, error.subject) from None
    is_gguf = "general.architecture" in file.metadata
    settings = file.metadata if is_gguf else file.document(CONFIG)
    if settings is None or (is_gguf and "adapter.type" not in settings):
        raise _no_adapter(path)
    for name, why in file.skipped.items():
        raise unsupported(f"{name} of {path} cannot be read: {why}")
    return AdapterFiles(path, is_gguf, settings, _download(file, place))


def _download(file: ModelFile, place: Place) -> dict[str, NDArray[Any]]:
    client, prefix = place.client, f"adapters/{uuid.uuid4().hex}/"
    request = weights_pb2.LoadWeightsRequest(
        path=file.path,
        prefix=prefix,
        devices=[place.device] if place.device else [],
        private=True,
        settings_version=file.settings_version,
    )
    try:
        client._load(request, None)
        return {
            name: _values(client.read(prefix + name), dtype, list(file.shapes[name]))
            if dtype in _tensors.NUMPY_DTYPES
            else client.dequantize(prefix + name)
            for name, dtype in file.dtypes.items()
        }
    finally:
        client.delete(prefix=prefix)
