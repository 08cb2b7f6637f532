"""Chooses how a model's file becomes ops: by the built-in builder, or by tracing."""

from __future__ import annotations

import importlib

import grpc

from ballast._errors import Error, invalid
from ballast.models._decoder import Decoder
from ballast.models._file import ModelFile, unsupported
from ballast.models._folder_architecture import read_folder
from ballast.models._gguf_architecture import read_gguf
from ballast.models._settings import Settings
from ballast.models._transformer import Transformer, by_length


def is_folder(file: ModelFile) -> bool:
    """A GGUF file describes itself, whatever lies beside it."""
    return "config.json" in file.documents and "general.architecture" not in file.metadata


def open_decoders(
    file: ModelFile, cache_dtype: str, dtype: str, traced: bool | None
) -> list[Decoder]:
    """One for each range of a text's lengths, shortest first."""
    if not is_folder(file):
        if "general.architecture" not in file.metadata:
            raise unsupported(f"{file.path} names no architecture, and has no config.json with it")
        if traced:
            raise invalid(f"only a Hugging Face folder can be traced, and {file.path} is not one")
        return [Transformer(file, a, cache_dtype, dtype) for a in by_length(read_gguf(file))]
    _refuse_altered_weights(file)
    if traced:
        return _trace(file, cache_dtype, dtype, "traced=True was asked for")
    try:
        return [Transformer(file, a, cache_dtype, dtype) for a in by_length(read_folder(file))]
    except Error as error:
        if traced is False or error.code is not grpc.StatusCode.UNIMPLEMENTED:
            raise
        why = error.message
    return _trace(file, cache_dtype, dtype, why)


def _refuse_altered_weights(file: ModelFile) -> None:
    config = Settings(file.document("config.json"), f"config.json of {file.path}")
    if "quantization" in config:
        raise config.refusal("quantization", "weights quantized by this method are not supported")
    if "adapter_config.json" in file.documents:
        how = "open the base model, and pass the adapter to its with_adapter"
        raise unsupported(f"{file.path} has an adapter_config.json: {how}")


def _trace(file: ModelFile, cache_dtype: str, dtype: str, why: str) -> list[Decoder]:
    try:
        module = importlib.import_module("ballast.models._traced_decoder")
        decoders: list[Decoder] = module.trace_decoders(file, cache_dtype=cache_dtype, dtype=dtype)
    except ModuleNotFoundError as error:
        how = "pip install 'ballast-client[torch]'"
        raise unsupported(f"{why}. Tracing the model needs {error.name}: {how}") from error
    except Error as error:
        message = f"{error.message}. The model was traced because {why}"
        raise Error(error.code, message, error.reason, error.subject) from error
    return decoders
