"""`torch.compile(module, backend="ballast")`.

Dynamo hands over a graph whose arguments include the weights, and calls the result for any module
of the same class. So programs are made at call time, each for the weights that it was called with.
"""

from __future__ import annotations

import functools
import os
import re
import threading
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ballast._client import DEFAULT_TARGET, Client
from ballast._errors import Error, invalid
from ballast._route import Tls
from ballast.torch._compile import RemoteModule, compile
from ballast.torch._lower import MODULE_PATH

_OPTIONS = ("client", "quantize", "device")
_MOST_PROGRAMS = 16
_OPEN = torch.export.Dim.AUTO(min=2)  # For a size of 1, Dynamo makes another graph.


def backend(
    graph: Any, examples: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """Its options are `compile`'s client, quantize and device."""
    given = dict(options or {})
    if unknown := given.keys() - set(_OPTIONS):
        raise invalid(f"the backend's options are {', '.join(_OPTIONS)}, not {', '.join(unknown)}")
    given["client"] = given.get("client") or _client_from_environment()
    return _Graph(graph, given).run


def register() -> None:
    """Names the backend, unless an installed package's entry point has, and gives it whole graphs.

    Without `fullgraph`, Dynamo runs what it cannot trace in Python, and may never tell a backend.
    It has no way for a backend to ask for that setting, so its entry is wrapped, for ours alone.
    """
    if "ballast" not in torch.compiler.list_backends():
        torch._dynamo.register_backend(backend, "ballast")
    optimize = torch._dynamo.optimize

    @functools.wraps(optimize)
    def optimize_whole(*args: Any, **settings: Any) -> Any:
        if getattr(settings.get("backend"), "compiler_fn", None) is backend:
            settings["nopython"] = True
        return optimize(*args, **settings)

    torch._dynamo.optimize = optimize_whole


def _client_from_environment() -> Client:
    """By the variables that the `ballast` command reads."""
    server, token, tls, *files = (
        os.environ.get(f"BALLAST_{name}") or None
        for name in ("SERVER", "TOKEN", "TLS", "CA", "CERT", "KEY")
    )
    is_secure = any(files) or (tls or "0").lower() not in ("0", "false", "f", "no", "n", "off")
    targets = [target.strip() for target in (server or DEFAULT_TARGET).split(",")]
    return Client(targets, token=token and token.strip(), tls=is_secure and Tls(*files))


class _Number(NamedTuple):
    """Dynamo passes a float that has changed as a tensor, and its graph asks for the item."""

    value: float

    def item(self) -> float:
        return self.value


class CompiledGraph(torch.nn.Module):
    """Dynamo's graph with its weights and numbers filled in. The weights are named after it."""

    def __init__(self, graph: _Graph, args: Sequence[Any]) -> None:
        super().__init__()
        self._graph = graph
        self._numbers = graph.numbers_in(args)
        for place in graph.weights:
            self.register_buffer(f"weight{place}", args[place].detach())

    def forward(self, *tensors: Any) -> Any:
        graph = self._graph
        args = self._numbers | dict(zip(graph.inputs, tensors, strict=True))
        args |= {place: self.get_buffer(f"weight{place}") for place in graph.weights}
        args |= {place: args[source].shape[axis] for place, (source, axis) in graph.sizes.items()}
        with torch.fx.traceback.preserve_node_meta():
            return torch.fx.Interpreter(graph.module).run(*(args[place] for place in sorted(args)))


class _Compiled(NamedTuple):
    state: list[Any]
    weights: list[weakref.ref[Any]]
    remote: RemoteModule


class _Graph:
    """Attributes:
    inputs, weights, numbers: The places of each kind among the graph's arguments.
    sizes: For an argument that is a dimension of an input, that input's place and axis.
    """

    def __init__(self, module: Any, options: Mapping[str, Any]) -> None:
        self.module = module
        self._options = options
        self._programs: deque[_Compiled] = deque(maxlen=_MOST_PROGRAMS)
        self._lock = threading.Lock()

        for node in module.graph.nodes:
            node.meta["custom"] = {MODULE_PATH: _module_path(node)}
        nodes = module.graph.find_nodes(op="placeholder")
        values = [node.meta["example_value"] for node in nodes]
        tensors = [
            place
            for place, node in enumerate(nodes)
            if torch.is_tensor(values[place]) and not node.meta["grapharg"].pass_arg_as_tensor
        ]
        self.weights = [place for place in tensors if _is_weight(nodes[place])]
        self.inputs = [place for place in tensors if place not in self.weights]
        if not self.inputs:
            self.inputs, self.weights = self.weights, []
        self._open_axes = [
            [axis for axis, n in enumerate(values[place].shape) if isinstance(n, torch.SymInt)]
            for place in self.inputs
        ]
        dimensions = {
            str(values[place].shape[axis]): (place, axis)
            for place, axes in zip(self.inputs, self._open_axes, strict=True)
            for axis in axes
        }
        others = {place: str(x) for place, x in enumerate(values) if place not in tensors}
        self.sizes = {place: dimensions[x] for place, x in others.items() if x in dimensions}
        self.numbers = [place for place in others if place not in self.sizes]

    def numbers_in(self, args: Sequence[Any]) -> dict[int, Any]:
        given = {place: args[place] for place in self.numbers}
        return {place: _Number(x.item()) if torch.is_tensor(x) else x for place, x in given.items()}

    def run(self, *args: Any) -> Any:
        """Errors arise here, where Dynamo neither wraps them nor falls back to running locally."""
        tensors = [args[place] for place in self.inputs]
        with self._lock:
            remote = self._program_for(args, tensors)
        return remote(*tensors)

    def _program_for(self, args: Sequence[Any], tensors: Sequence[Any]) -> RemoteModule:
        weights = [args[place] for place in self.weights]
        state = [self.numbers_in(args), *((id(w), w.data_ptr(), _changes(w)) for w in weights)]
        for known in self._programs:
            is_current = known.state == state and all(each() is not None for each in known.weights)
            if is_current and _accepts(known.remote, tensors):
                return known.remote
        shapes = [[dict.fromkeys(axes, _OPEN) for axes in self._open_axes]]
        bound = CompiledGraph(self, args)
        remote = compile(bound, example_inputs=tensors, dynamic_shapes=shapes, **self._options)
        self._programs.appendleft(_Compiled(state, [*map(weakref.ref, weights)], remote))
        return remote


def _module_path(node: Any) -> str:
    """Dynamo's is a Python expression, such as "L['self'].layers[0]"."""
    source, _ = [("", ""), *node.meta.get("nn_module_stack", {}).values()][-1]
    return ".".join(re.findall(r"\w+", source.replace("._modules", ""))[2:])


def _is_weight(placeholder: Any) -> bool:
    is_buffer = placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    return bool(is_buffer) or isinstance(placeholder.meta["grapharg"].example, torch.nn.Parameter)


def _changes(tensor: Any) -> int:
    """How many times it was changed in place."""
    return 0 if tensor.is_inference() else int(tensor._version)


def _accepts(remote: RemoteModule, tensors: Sequence[Any]) -> bool:
    try:
        remote._trace_for(tensors)
    except Error:
        return False
    return True
