"""Any model of `transformers` as a trace, whose weights are its folder's on the server.

Tracing takes PyTorch and many seconds, so traces are kept on disk, and one that is found there
takes neither.
"""

from __future__ import annotations

import contextlib
import functools
import gzip
import hashlib
import importlib.metadata
import json
import os
import tempfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ballast._errors import invalid
from ballast._program import Program, Value
from ballast._trace import Perform, Trace, call
from ballast.models._file import ModelFile, unsupported

_PACKAGE = Path(__file__).parents[1]
_TRACER_SOURCES = ("_trace.py", "torch/*.py", "models/_traced*.py")
_MATRIX_METHODS = ("linear", "gather", "matmul")


class Recipe(NamedTuple):
    """What to trace of a folder."""

    auto_class: str
    output: str
    layouts: tuple[str, ...]  # To try in turn: "cached", "packed" or "padded".
    token_types: bool = False
    dtype: str = "f32"
    cache_dtype: str = "f16"
    encoder_alone: bool = False  # Of a model that has a decoder too.
    long_rope: bool = False  # With the frequencies that LongRoPE has for long texts.


class TracedModel:
    """Attributes:
    inputs: Of "input_ids", "token_type_ids" and "attention_mask", those that it takes, as I32.
    packed: Whether they are [tokens], in sequences. If not, they are [batch, length].
    longest: The most tokens of a text for which it is right, if there is a limit.
    positions: How many tokens its config gives it positions for, if it says.
    has_long_rope: Whether the recipe with `long_rope` serves longer texts.
    output_shape: The output's dimensions after those of the inputs.
    aliases: The folder's tensors by the model's names for them, where those differ, and by `HEAD`.
    marked_layers: Those whose outputs the trace marks, in its order.
    """

    def __init__(self, file: ModelFile, traced: Mapping[str, Any]) -> None:
        self._file = file
        self._body, *self._head = map(Trace.from_json, traced["traces"])
        self.inputs = tuple(self._body.inputs)
        self.packed: bool = traced["layout"] != "padded"
        self.longest: int | None = traced["longest"]
        self.positions: int | None = traced["positions"]
        self.has_long_rope: bool = traced["has_long_rope"]
        self.output_shape: tuple[int, ...] = tuple(traced["output_shape"])
        self.aliases: dict[str, str] = traced["aliases"]
        self.marked_layers = [s.args[1] for s in self._body.steps if s.method == "layer_output"]
        steps = [step for trace in (self._body, *self._head) for step in trace.steps]
        operands = [x for step in steps if step.method in _MATRIX_METHODS for x in step.args]
        operands += [x for step in steps if step.method == "routed_linear" for x in step.args[1]]
        file.keep(*file.shapes.keys() - {x.get("weight") for x in operands if x})

    def declare(self, p: Program) -> dict[str, Value]:
        """Gives `p` the model's inputs."""
        return self._body.declare(p)

    def add_to(self, p: Program, inputs: Mapping[str, Value], perform: Perform = call) -> Value:
        """Adds the model to `p`. With a KV cache, it stops before the head."""
        return self._body.add_to(p, inputs, self._file.weight, perform)[0]

    def add_head_to(self, p: Program, hidden: Value, perform: Perform) -> Value:
        return self._head[0].add_to(p, {"hidden": hidden}, self._file.weight, perform)[0]


def trace_model(file: ModelFile, recipe: Recipe) -> TracedModel:
    """Call it before the file is loaded. It raises ImportError without the `torch` extra."""
    config = _config(file)
    path = _cache_folder() / f"{_key(file, config, recipe)}.json.gz"
    traced = _read(path)
    if traced is None:
        from ballast.models._traced_export import trace_folder

        text = json.dumps(trace_folder(file, config, recipe))
        _write(path, text)
        traced = json.loads(text)
    return TracedModel(file, traced)


def _config(file: ModelFile) -> dict[str, Any]:
    config = file.document("config.json")
    if not isinstance(config, dict):
        raise invalid(f"{file.path} has no config.json that describes a model")
    if "adapter_config.json" in file.documents:
        raise unsupported(
            f"{file.path} has an adapter_config.json: merge the adapter, and save that"
        )
    return config


def _cache_folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(os.environ.get("BALLAST_CACHE_DIR") or Path(caches, "ballast"), "traces")


def _key(file: ModelFile, config: Mapping[str, Any], recipe: Recipe) -> str:
    versions = [importlib.metadata.version(name) for name in ("torch", "transformers")]
    facts = [_tracer_digest(), versions, config, file.shapes, file.dtypes, file.skipped, recipe]
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()


@functools.cache
def _tracer_digest() -> str:
    sources = sorted(path for pattern in _TRACER_SOURCES for path in _PACKAGE.glob(pattern))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def _read(path: Path) -> Any:
    """None if it is missing or damaged, which gzip's checksum shows."""
    try:
        return json.loads(gzip.decompress(path.read_bytes()))
    except (OSError, EOFError, zlib.error, ValueError):
        return None


def _write(path: Path, text: str) -> None:
    """A cache that cannot be written costs only time."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_bytes(gzip.compress(text.encode(), compresslevel=1))
            draft.replace(path)
