"""Writes a graph as a `Trace`: one call of a `Program`'s method for each node, or nearly."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import sympy
import torch

from ballast import _tensors
from ballast._shapes import TOKENS
from ballast._trace import Axis, Step, Trace
from ballast.models._file import unsupported
from ballast.torch import _build as b
from ballast.torch._graph import Dim, Node, is_open, ordered
from ballast.torch._rows import has

_ARITHMETIC = {
    "Add": "add",
    "Mul": "mul",
    "FloorDiv": "floor_div",
    "CleanDiv": "floor_div",
    "Mod": "mod",
    "PythonMod": "mod",
    "Min": "min",
    "Max": "max",
}
# These cannot leave the range of 16 bits where the model's own arithmetic would not.
_MAY_BE_NARROW = ("add", "swiglu", "geglu", "geglu_tanh", "gelu", "gelu_tanh", "silu", "relu")
_TUNED = ("linear", "routed_linear", "matmul", "convolution", "normalize", "packed_rope")
_STORED = "stored"  # As a dtype: whichever the weight has.


class _Result(NamedTuple):
    argument: Any
    dtype: str


class Emitter:
    """Args:
    axes: The inputs' open dimensions, but for `rows`, each with its name and range.
    solved: Each symbol in terms of those dimensions.
    rows: The symbol that is the tokens axis, if one is.
    dtype: What products and norms round their results to.
    """

    def __init__(
        self,
        axes: Mapping[Dim, tuple[str, Axis]],
        solved: Mapping[Any, Any],
        rows: Dim = None,
        *,
        dtype: str = "f32",
        cache_dtype: str = "f16",
    ) -> None:
        self.trace = Trace(axes=dict(axes.values()))
        self._names = {str(dim): name for dim, (name, _) in axes.items()}
        self._solved = solved
        self._rows = rows
        self._dtype = dtype
        self._cache_dtype = cache_dtype
        self._caches = 0
        self._unrounded: set[Node] = set()
        self._results: dict[Node, _Result] = {}

    def input(self, name: str, node: Node, dtype: str | None = None) -> None:
        """Takes `node` from outside, where it has `dtype`, whatever it depends on."""
        shape: list[Any] = [
            TOKENS if n == self._rows else self._names.get(str(n), n) for n in node.shape
        ]
        self.trace.inputs[name] = (dtype or node.dtype, shape)
        self._results[node] = _Result({"input": name}, dtype or node.dtype)

    def output(self, node: Node, dtype: str | None = None) -> None:
        """With a dtype, it is a value of its own, as a program's output must be."""
        nodes = ordered([node], stop=self._results.__contains__)
        if dtype == "f32":  # Logits are not rounded on their way out.
            self._unrounded.update([each for each in nodes if each.op in _TUNED][-1:])
        for each in nodes:
            if each not in self._results:
                self._results[each] = self._emit(each)
        argument, own = self._results[node]
        if dtype and (own != dtype or "step" not in argument or argument in self.trace.outputs):
            argument = self._step("elementwise", "cast", argument, dtype=dtype)
        self.trace.outputs.append(argument)

    def _step(self, method: str, *args: Any, part: int | None = None, **options: Any) -> Any:
        given = {name: setting for name, setting in options.items() if setting is not None}
        self.trace.steps.append(Step(method, list(args), given, part))
        return {"step": len(self.trace.steps) - 1}

    def _of(self, operand: Any) -> Any:
        return self._results[operand].argument if isinstance(operand, Node) else operand

    def _as(self, node: Node, dtype: str) -> Any:
        argument, own = self._results[node]
        return (
            argument if own == dtype else self._step("elementwise", "cast", argument, dtype=dtype)
        )

    def _size(self, dim: Dim) -> Any:
        if has(dim, self._rows):
            return TOKENS
        return self._formula(dim.xreplace(self._solved)) if is_open(dim) else int(dim)

    def _formula(self, size: Any) -> Any:
        if size.is_Integer:
            return int(size)
        if size.is_Symbol:
            return {"axis": self._names[size.name]}
        kind = type(size).__name__
        numerator, denominator = (size.args[0] if kind == "floor" else size).as_numer_denom()
        if denominator != 1:
            return {"size": ["floor_div", self._formula(numerator), self._formula(denominator)]}
        if size.is_Pow and size.exp.is_Integer:
            kind, operands = "Mul", [size.base] * int(size.exp)
        elif kind in ("TruncToInt", "FloorToInt", "CeilToInt", "ceiling") and size.is_nonnegative:
            exact = _exactly(size.args[0])
            return self._formula(-sympy.floor(-exact) if kind[0] in "cC" else sympy.floor(exact))
        elif kind in _ARITHMETIC:
            operands = size.args
        else:
            raise unsupported(f"a program cannot compute the size {size}")
        parts = map(self._formula, operands)
        return functools.reduce(lambda x, y: {"size": [_ARITHMETIC[kind], x, y]}, parts)

    def _emit(self, node: Node) -> _Result:
        if node.op == "weight":
            return _Result({"weight": node["name"]}, _STORED)
        if node.op == "constant":
            value = node["value"].float() if node.dtype == "f32" else node["value"]
            value = value.to(torch.int32) if node.dtype == "i32" else value
            self.trace.arrays.append(_tensors.as_value(value))
            return _Result(
                self._step("constant", {"array": len(self.trace.arrays) - 1}), node.dtype
            )
        if "layer" in node.attributes:
            h, dtype = self._results[node.args[0]]
            step = self._step("layer_output", h, node["layer"], int(node.shape[-1]), dtype)
            return _Result(step, dtype)
        if node.op in b.ELEMENTWISE:
            return self._elementwise(node)
        if node.op in b.VIEWS or node.op in ("take_along", "index_select"):
            return self._moved(node)
        if node.op in _TUNED:
            return self._tuned(node)
        if node.op in ("attention", "packed_attention"):
            return self._attention(node)
        if node.op == "concat":
            return self._concat(node)
        return _Result(self._other(node), node.dtype)

    def _concat(self, node: Node) -> _Result:
        """Values of 16 bits stay so, beside each other or beside a weight."""
        dtypes = {self._results[x].dtype for x in node.args} - {_STORED}
        dtype = self._dtype if node.dtype == "f32" and dtypes == {self._dtype} else node.dtype
        parts = [self._as(x, dtype) for x in node.args]
        return _Result(self._step("concat", parts, axis=node["axis"]), dtype)

    def _elementwise(self, node: Node) -> _Result:
        dtypes = {self._results[x].dtype for x in node.operands}
        if _may_be_narrow(node) and node.dtype == "f32" and self._dtype in dtypes:
            dtype = self._dtype
        else:
            dtype = node.dtype
        is_said = node.op == "cast" or (node.dtype == "f32" and dtypes != {dtype})
        operands = [
            self._as(x, x.dtype)
            if isinstance(x, Node) and x.dtype != "f32" and node.op != "cast"
            else self._of(x)
            for x in node.args
        ]
        return _Result(
            self._step("elementwise", node.op, *operands, dtype=dtype if is_said else None), dtype
        )

    def _moved(self, node: Node) -> _Result:
        x, *indices = node.args
        source, dtype = self._results[x]
        axis = node.attributes.get("axis")
        if (
            node.op == "index_select"
            and x.op == "weight"
            and (x.rank, axis, x.dtype) == (2, 0, "f32")
        ):
            rows = self._step("gather", self._of(indices[0]), source, dtype=self._dtype)
            return _Result(rows, self._dtype)
        if node.op in ("reshape", "expand"):
            step = self._step(node.op, source, [*map(self._size, node.shape)])
        elif node.op == "permute":
            step = self._step("permute", source, node["axes"])
        elif node.op == "slice":
            start, count = node["start"], node.shape[node["axis"]]
            stop = b.most(start + (count - 1) * node["step"] + 1, start)
            bounds = (self._size(start), self._size(stop), node["step"])
            step = self._step("slice", source, *bounds, axis=axis)
        elif node.op == "unfold":
            step = self._step("unfold", source, self._size(node.shape[-1]), node["step"], axis=axis)
        else:
            step = self._step(node.op, source, self._of(indices[0]), axis=axis)
        return _Result(step, dtype)

    def _tuned(self, node: Node) -> _Result:
        x, *rest = map(self._of, node.args)
        dtype = "f32" if node in self._unrounded else self._dtype
        is_default = node.op != "matmul" and self._results[node.args[0]].dtype == dtype
        options = {**node.attributes, "dtype": None if is_default else dtype}
        if node.op == "normalize":
            step = self._step(
                "normalize", options.pop("kind"), x, options.pop("eps"), *rest, **options
            )
        elif node.op == "packed_rope":
            step = self._step("rope", x, rest[0], frequencies=rest[1], **options)
        elif node.op == "routed_linear":
            chosen, bias, scales, *weights = rest
            step = self._step(node.op, x, weights, chosen, bias, scales=scales, **options)
        elif node.op == "linear" and node.args[1].op != "weight":
            step = self._step("matmul", x, self._step("transpose", rest[0]), dtype=dtype)
            if rest[1] is not None:
                step = self._step("elementwise", "add", step, rest[1], dtype=dtype)
        else:
            step = self._step(node.op, x, *rest, **options)
        return _Result(step, dtype)

    def _attention(self, node: Node) -> _Result:
        q, k, v, mask, sinks = node.args
        options = dict(node.attributes)
        dtype = options.pop("cache_dtype", None)
        if options.pop("cached", False):  # By call site, since a layer may attend twice.
            options |= {
                "cache": f"attention.{self._caches}",
                "cache_dtype": dtype or self._cache_dtype,
            }
            self._caches += 1
        dtype = dtype or self._dtype
        operands = [self._as(x, dtype) for x in (q, k, v)]
        mask = mask and (self._of(mask) if mask.dtype == "f32" else self._as(mask, mask.dtype))
        step = self._step("attention", *operands, mask=mask, sinks=self._of(sinks), **options)
        return _Result(step, dtype)

    def _other(self, node: Node) -> Any:
        args = [self._as(x, x.dtype) for x in node.args]
        if node.op == "size":
            return self._step("elementwise", "cast", self._size(node["size"]), dtype="i64")
        if node.op == "arange":
            return self._step("arange", self._size(node.shape[0]))
        if node.op == "rounded":
            narrow = self._step("elementwise", "cast", *args, dtype=node["to"])
            return self._step("elementwise", "cast", narrow, dtype="f32")
        if node.op == "reduce":
            return self._step("reduce", node["kind"], *args, node["axes"], keepdims=True)
        if node.op == "top_k":
            return self._step("top_k", *args, node.shape[-1], part=1)
        if node.op == "pad":
            widths = [self._size(node["before"]), self._size(node["after"])]
            return self._step(
                "pad", *args, [widths] + [[0, 0]] * (node.rank - 1 - node["axis"]), node["value"]
            )
        return self._step(node.op, *args, **node.attributes)


def _may_be_narrow(node: Node) -> bool:
    """A sigmoid only shrinks what it multiplies, as in CLIP's activation."""
    is_gate = node.op == "mul" and any(x.op == "sigmoid" for x in node.operands)
    return is_gate or node.op in _MAY_BE_NARROW


def _exactly(number: Any) -> Any:
    """A size's arithmetic in floats, as a fraction. Only powers of two divide without rounding."""
    kind = type(number).__name__
    if kind == "ToFloat" or (number.is_integer and not number.is_Float):
        return number.args[0] if kind == "ToFloat" else number
    if number.is_Float and sympy.Rational(float(number)).q <= 1024:
        return sympy.Rational(float(number))
    if kind in ("IntTrueDiv", "FloatTrueDiv"):
        return _exactly(number.args[0]) / _exactly(number.args[1])
    if kind in ("Add", "Mul") or number.is_Rational:
        return number if number.is_Rational else number.func(*map(_exactly, number.args))
    raise unsupported(f"a program cannot compute the size {number}")
