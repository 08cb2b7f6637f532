"""Makes a program of a module whose weights are here, and runs it on flat lists of tensors."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ballast._errors import Error, invalid
from ballast._program import Program
from ballast._trace import Trace
from ballast.models._file import unsupported
from ballast.torch import _build as b
from ballast.torch import _rows
from ballast.torch._aten_layers import linear
from ballast.torch._dynamic_shapes import Opening
from ballast.torch._emit import Emitter
from ballast.torch._export import export
from ballast.torch._graph import Dim, Node, is_open, ordered, rewrite
from ballast.torch._lower import lower, refuse, refused
from ballast.torch._patterns import pack_rope, recognize
from ballast.torch._scores import as_attention
from ballast.torch._sizes import Sizes
from ballast.torch._structure import Arguments, Result
from ballast.torch._upload import Upload

_Places = frozenset[tuple[int, int]]  # Each is the index of a tensor, and an axis.

_MOST_TRACES = 8
_MOST_VALUES_IN_PROGRAM = 16
_ROW_MAJOR = torch.contiguous_format
_HALVES = {torch.float16: "f16", torch.bfloat16: "bf16"}
_HELD_AS = {"f32": torch.float32, "i32": torch.int32, "i64": torch.int64, "bool": torch.bool}


class _Flat(torch.nn.Module):
    """The module, from a list of tensors to a list of tensors."""

    def __init__(
        self, module: Any, example: Arguments, openings: Sequence[Mapping[int, Opening]]
    ) -> None:
        super().__init__()
        self.module = module
        self._example = example
        self._openings = openings
        self.result = Result()

    def forward(self, *tensors: Any) -> list[Any]:
        named: dict[str, Any] = {}
        for tensor, axes in zip(tensors, self._openings, strict=True):
            for axis, opening in axes.items():
                if opening.name is not None:
                    torch._check(
                        named.setdefault(opening.name, tensor.shape[axis]) == tensor.shape[axis]
                    )
        return self.result.take_apart(self._example.call(self.module, tensors))


class TracedModule:
    """Attributes:
    sizes: Checks the shapes of inputs.
    result: Has the place of each output.
    weights: The tensors that the program needs, by keys that are equal for the same tensor.
    matrices: The keys of those that are a Linear's.
    """

    def __init__(
        self,
        module: Any,
        example: Arguments,
        openings: Sequence[Mapping[int, Opening]],
        ones: _Places = frozenset(),
    ) -> None:
        name = type(module).__name__
        _refuse_types(name, module, example)
        blanks = [*map(_blank, example.tensors.values(), openings)]
        for index, axis in ones:
            blanks[index] = blanks[index].narrow(axis, 0, 1).clone(memory_format=_ROW_MAJOR)
        openings = [
            {axis: each for axis, each in axes.items() if (index, axis) not in ones}
            for index, axes in enumerate(openings)
        ]
        flat = _Flat(module, example, openings)
        self.result = flat.result
        open_axes = [[*axes] for axes in openings]
        exported = export(flat, blanks, open_axes, name, [*example.tensors], guards_ones=True)
        self.sizes = Sizes(exported, blanks)
        _apply_openings(self.sizes, [*example.tensors], openings)

        outputs = [*map(b.as_node, lower(exported, {}))]
        refuse(name, refused(outputs))
        self._input_dtypes = [blank.dtype for blank in blanks]
        (returned,) = exported.graph.output_node().args
        self._output_dtypes = [getattr(node.meta["val"], "dtype", int) for node in returned]
        self.weights: dict[str, Any] = {}
        outputs = rewrite(rewrite(recognize(outputs), as_attention), pack_rope)
        floats = _sole_float(exported)
        if floats == "bf16" and not any("attention" in node.op for node in ordered(outputs)):
            floats = "f32"  # It has few digits, and only attention needs it for the tensor cores.
        if floats != "f32":
            outputs = rewrite(outputs, _patches_as_linear)
        outputs = rewrite(outputs, self._as_weight)
        self.matrices = {
            node.args[1]["name"]
            for node in ordered(outputs)
            if node.op == "linear" and not node.origin.startswith("aten.conv")
        }
        self._trace = self._emit(outputs, [*example.tensors], floats)

    def register(self, upload: Upload) -> None:
        """Has the server check the program. `upload` has the weights."""
        self.weights, self._upload = {}, upload
        self.program = p = Program()
        outputs = self._trace.add_to(p, self._trace.declare(p), upload.names.__getitem__)
        p.output(**{f"output.{index}": value for index, value in enumerate(outputs)})
        p.bind(upload.versions)
        upload.call(lambda: upload.client.register(p, device=upload.device))

    def run(self, tensors: Sequence[Any]) -> list[Any]:
        upload = self._upload
        inputs = dict(zip(self._trace.inputs, map(sendable, tensors), strict=True))
        outputs = upload.call(lambda: upload.client.run(self.program, inputs, device=upload.device))
        pairs = zip(outputs.values(), self._output_dtypes, strict=True)
        return [int(y) if dtype is int else y.to(dtype) for y, dtype in pairs]

    def _as_weight(self, node: Node) -> Node | None:
        most = 0 if node.rank == 2 else _MOST_VALUES_IN_PROGRAM  # A Linear needs a weight.
        if node.op != "constant" or b.count(node.shape) <= most:
            return None
        value = node["value"]
        name = repr((value.data_ptr(), value.shape, value.stride(), value.dtype, value.device))
        self.weights[name] = value
        return Node("weight", (), node.shape, node.dtype, {"name": name})

    def _emit(self, outputs: Sequence[Node], names: Sequence[str], floats: str) -> Trace:
        used = {node["index"]: node for node in ordered(outputs) if node.op == "input"}
        inputs = [
            used.get(index) or Node("input", (), shape, b.dtype_of(dtype))
            for index, (shape, dtype) in enumerate(
                zip(self.sizes.shapes, self._input_dtypes, strict=True)
            )
        ]
        rows = _batch_axis(inputs, outputs)
        places = {
            dim: f"{name}.shape[{axis}]"
            for name, node in reversed([*zip(names, inputs, strict=True)])
            for axis, dim in enumerate(node.shape)
        }
        axes = {dim: (places[dim], axis) for dim, axis in self.sizes.axes.items() if dim != rows}
        emitter = Emitter(axes, self.sizes.solved, rows, dtype=floats)
        for index, (node, dtype) in enumerate(zip(inputs, self._input_dtypes, strict=True)):
            emitter.input(f"input.{index}", node, _HALVES.get(dtype))
        for node, dtype in zip(outputs, self._output_dtypes, strict=True):
            emitter.output(node, _HALVES.get(dtype, node.dtype))
        return emitter.trace


def trace_module(
    module: Any, example: Arguments, openings: Sequence[Mapping[int, Opening]]
) -> list[TracedModule]:
    """The general trace, and then one for each way in which the module treats a size of 1 apart."""
    traces = [(_Places(), TracedModule(module, example, openings))]
    tried = {_Places()}
    for fixed, traced in traces:
        for ones in (fixed | places for places in traced.sizes.places_that_cannot_be_one()):
            if ones not in tried and len(tried) < _MOST_TRACES:
                tried.add(ones)
                with contextlib.suppress(Error):  # A call with such sizes is then refused.
                    traces.append((ones, TracedModule(module, example, openings, ones)))
    return [traced for _, traced in traces]


def sendable(tensor: Any) -> Any:
    return tensor if tensor.dtype in _HALVES else tensor.to(_HELD_AS[b.dtype_of(tensor.dtype)])


def _sole_float(exported: Any) -> str:
    """16 bits only if the module has no wider value: one that does may need the digits."""
    graphs = (m.graph for m in exported.graph_module.modules() if hasattr(m, "graph"))
    values = (node.meta.get("val") for graph in graphs for node in graph.nodes)
    dtypes = {x.dtype for x in values if torch.is_tensor(x) and x.is_floating_point()}
    return _HALVES.get(dtypes.pop(), "f32") if len(dtypes) == 1 else "f32"


def _patches_as_linear(node: Node) -> Node | None:
    """A convolution whose windows tile the image, as in a ViT. Only a Linear has tensor cores."""
    if node.op != "convolution" or node.rank != 4 or node.args[1].op != "constant":
        return None
    x, weight, bias = node.args
    (batch, _, rows, columns), (outputs, channels, height, width) = node.shape, weight.shape
    settings = [list(node[name]) for name in ("stride", "padding", "dilation")]
    tiles = x.shape[1:] == (channels, rows * height, columns * width)
    if settings != [[height, width], [0, 0], [1, 1]] or not tiles or any(map(is_open, x.shape[1:])):
        return None
    patches = b.permute(
        b.reshape(x, (batch, channels, rows, height, columns, width)), [0, 2, 4, 1, 3, 5]
    )
    size = channels * height * width
    y = linear(
        b.reshape(patches, (batch, rows, columns, size)),
        b.constant(weight["value"].reshape(outputs, size)),
        bias,
    )
    return b.move(y, 3, 1)


def _refuse_types(name: str, module: Any, example: Arguments) -> None:
    if not example.tensors:
        raise invalid(f"the example of {name}'s arguments has no tensor")
    held = itertools.chain(module.named_parameters(), module.named_buffers())
    if absent := next((path for path, tensor in held if tensor.is_meta), None):
        raise invalid(f"{absent} of {name} is on the meta device, so it has no values to send")
    for path, tensor in itertools.chain(example.tensors.items(), module.named_parameters()):
        if tensor.is_complex() or tensor.dtype in (torch.float64, torch.uint32, torch.uint64):
            raise unsupported(f"{path} is {tensor.dtype}, which a program does not have")


def _blank(example: Any, openings: Mapping[int, Opening]) -> Any:
    """Only its type matters. An axis of size 1 would be fixed, so an open one is made longer."""
    shape = [max(n, 2) if axis in openings else n for axis, n in enumerate(example.shape)]
    return torch.zeros(shape, dtype=example.dtype, device=example.device)


def _apply_openings(
    sizes: Sizes, names: Sequence[str], openings: Sequence[Mapping[int, Opening]]
) -> None:
    for name, shape, axes in zip(names, sizes.shapes, openings, strict=True):
        for axis, opening in axes.items():
            if is_open(shape[axis]):
                sizes.restrict(shape[axis], opening.least, opening.most)
            elif opening.is_required:
                raise invalid(
                    f"{name}.shape[{axis}] cannot be open: the module fixes it at {shape[axis]}"
                )


def _batch_axis(inputs: Sequence[Node], outputs: Sequence[Node]) -> Dim:
    """The inputs' first axis, if the program only carries it along."""
    rows = next((x.shape[0] for x in inputs if x.rank and is_open(x.shape[0])), None)
    return rows if rows is not None and _rows.can_be_tokens(rows, inputs, outputs) else None
