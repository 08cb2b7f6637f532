"""Makes nodes: finds their shapes and dtypes, and leaves out what does nothing.

An axis may be negative here, and never is in a node.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import sympy
import torch

from ballast.torch._graph import CannotLowerError, Dim, Node, Shape, is_open, plain, same

COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge", "not"}
_BITWISE = {"and", "or", "xor"}
_WHOLE = {"add", "sub", "mul", "min", "max", "floor_div", "mod", "neg", "abs", "sign", "clamp"}
_REAL = {
    *("div", "pow", "exp", "expm1", "log", "log1p", "sqrt", "rsqrt", "sin", "cos", "tanh", "erf"),
    *("sigmoid", "softplus", "relu", "silu", "gelu", "gelu_tanh", "floor", "ceil", "round"),
    *("swiglu", "geglu", "geglu_tanh"),
}
ELEMENTWISE = COMPARISONS | _BITWISE | _WHOLE | _REAL | {"where", "cast"}
VIEWS = {"reshape", "permute", "expand", "slice", "unfold"}

_WIDTHS = ["bool", "i32", "i64", "f32"]
_TORCH_DTYPES = {"bool": torch.bool, "i32": torch.int32, "i64": torch.int64, "f32": torch.float32}
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1}


def dtype_of(dtype: Any) -> str:
    """What holds the values of one of PyTorch's dtypes."""
    if dtype.is_floating_point:
        return "f32"
    if dtype.is_complex or dtype in (torch.uint32, torch.uint64):
        raise CannotLowerError(f"a program has no {dtype}")
    return "bool" if dtype == torch.bool else "i64" if dtype == torch.int64 else "i32"


def widest(operands: Iterable[Any]) -> str:
    """The dtype of arithmetic on nodes and numbers, of which only a float has a say."""
    dtypes = [
        x.dtype if isinstance(x, Node) else "f32" if isinstance(x, float) else "bool"
        for x in operands
    ]
    return max(dtypes, key=_WIDTHS.index)


def constant(tensor: Any) -> Node:
    """A tensor that repeats itself by a stride of 0 is held only once."""
    held = tensor[tuple(slice(None) if step else slice(1) for step in tensor.stride())]
    held = tensor if held.shape == tensor.shape else held
    node = Node("constant", (), held.shape, dtype_of(tensor.dtype), {"value": held})
    return expand(node, tensor.shape)


def as_node(x: Any, dtype: str | None = None) -> Node:
    """A node, a number or a size, as a node."""
    if is_open(x):
        x = _computed_size(x)
    elif not isinstance(x, Node):
        x = plain(x)
        own = "bool" if isinstance(x, bool) else "i64" if isinstance(x, int) else "f32"
        x = constant(torch.tensor(x if own != "f32" else float(x), dtype=_TORCH_DTYPES[own]))
    return cast(x, dtype or x.dtype)


def _computed_size(size: Dim) -> Node:
    """Whole sizes are computed before a run. Fractions of them are ops."""
    if size.is_integer:
        return Node("size", (), (), "i64", {"size": size})
    kind = type(size).__name__.removeprefix("OpaqueUnaryFn_")
    names = {"Add": "add", "Mul": "mul", "Pow": "pow", "FloatPow": "pow", "ToFloat": "cast"}
    function = "div" if kind.endswith("TrueDiv") else names.get(kind, kind)
    if function not in ELEMENTWISE:
        raise CannotLowerError(f"a program cannot compute {size}")
    first, *rest = (as_node(arg, "f32") for arg in size.args)
    for operand in rest:
        first = apply(function, first, operand)
    return first if rest or function == "cast" else apply(function, first)


def full(shape: Sequence[Dim], value: Any, dtype: str) -> Node:
    return expand(as_node(value, dtype), shape)


def uniform(x: Any) -> Any:
    """The number that all of `x` is known to be, or None."""
    if not isinstance(x, Node):
        return None if is_open(x) else x
    x = x.args[0] if x.op == "expand" else x
    return x["value"].item() if x.op == "constant" and x["value"].numel() == 1 else None


def arange(count: Dim) -> Node:
    if is_open(count):
        return Node("arange", (), (count,), "i64")
    return constant(torch.arange(int(count)))


def broadcast(*shapes: Sequence[Dim]) -> Shape:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + tuple(shape) for shape in shapes), strict=True)
    return tuple(next((n for n in column if n != 1), 1) for column in columns)


def cast(x: Node, dtype: str) -> Node:
    if x.dtype == dtype:
        return x
    if uniform(x) is not None:
        return expand(constant(torch.tensor(uniform(x)).to(_TORCH_DTYPES[dtype])), x.shape)
    return apply("ne", x, 0) if dtype == "bool" else Node("cast", (x,), x.shape, dtype)


def apply(function: str, *operands: Any) -> Node:
    """An elementwise function of nodes, numbers and sizes."""
    args = [as_node(x) if is_open(x) or isinstance(x, bool) else plain(x) for x in operands]
    shape = broadcast((), *(x.shape for x in args if isinstance(x, Node)))
    condition = [as_node(args.pop(0))] if function == "where" else []
    if not any(isinstance(x, Node) for x in args):
        args[0] = as_node(args[0])
    if function in _WHOLE or (function == "where" and not all(isinstance(x, Node) for x in args)):
        args = [cast(x, "i64") if isinstance(x, Node) and x.dtype == "bool" else x for x in args]
    dtype = "bool" if function in COMPARISONS else "f32" if function in _REAL else widest(args)
    args = [*condition, *_numbers_inlined(args)]

    if function in ("add", "mul") and not isinstance(args[0], Node):
        args.reverse()
    if function in _NEUTRAL and not isinstance(args[1], Node) and args[1] == _NEUTRAL[function]:
        return expand(cast(args[0], dtype), shape)
    own = broadcast(*(x.shape for x in args if isinstance(x, Node)))
    return expand(Node(function, tuple(args), own, dtype), shape)


def _numbers_inlined(args: Sequence[Any]) -> list[Any]:
    """With uniform nodes as numbers, unless that would change the result's dtype."""
    inlined = [x if uniform(x) is None or widest([x]) == "bool" else uniform(x) for x in args]
    has_node = any(isinstance(x, Node) for x in inlined)
    return inlined if has_node and widest(inlined) == widest(args) else list(args)


def add(a: Any, b: Any) -> Node:
    return apply("add", a, b)


def sub(a: Any, b: Any) -> Node:
    return apply("sub", a, b)


def mul(a: Any, b: Any) -> Node:
    return apply("mul", a, b)


def div(a: Any, b: Any) -> Node:
    return apply("div", a, b)


def where(condition: Any, a: Any, b: Any) -> Node:
    return apply("where", condition, a, b)


def replaced(shape: Shape, axis: int, *dims: Dim) -> Shape:
    axis %= len(shape)
    return (*shape[:axis], *dims, *shape[axis + 1 :])


def _view(op: str, x: Node, shape: Sequence[Dim], **attributes: Any) -> Node:
    if uniform(x) is not None and op != "expand":
        return full(shape, uniform(x), x.dtype)
    return Node(op, (x,), tuple(shape), x.dtype, attributes)


def _has_shape(x: Node, shape: Sequence[Dim]) -> bool:
    return x.rank == len(shape) and all(map(same, x.shape, shape))


def reshape(x: Node, shape: Sequence[Dim]) -> Node:
    x = x.args[0] if x.op == "reshape" else x
    return x if _has_shape(x, shape) else _view("reshape", x, shape)


def expand(x: Node, shape: Sequence[Dim]) -> Node:
    if _has_shape(x, shape):
        return x
    if x.op != "constant" and _has_shape(x, shape[len(shape) - x.rank :]):
        leading = shape[: len(shape) - x.rank]
        if all(n == 1 for n in leading):
            return reshape(x, shape)
    return _view("expand", x.args[0] if x.op == "expand" else x, shape)


def unsqueeze(x: Node, axis: int) -> Node:
    axis %= x.rank + 1
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def permute(x: Node, axes: Sequence[int]) -> Node:
    order = [axis % x.rank for axis in axes]
    if x.op == "permute":
        x, order = x.args[0], [x["axes"][axis] for axis in order]
    shape = [x.shape[axis] for axis in order]
    moved = [axis for axis in order if x.shape[axis] != 1]
    return reshape(x, shape) if moved == sorted(moved) else _view("permute", x, shape, axes=order)


def move(x: Node, source: int, target: int) -> Node:
    """With axis `source` at `target`, and the others in their order."""
    axes = [axis for axis in range(x.rank) if axis != source % x.rank]
    axes.insert(target % x.rank, source % x.rank)
    return permute(x, axes)


def narrow(x: Node, axis: int, start: Dim, count: Dim, step: int = 1) -> Node:
    """`count` values from `start` on, all of which lie within the axis."""
    if start == 0 and step == 1 and same(count, x.shape[axis]):
        return x
    shape = replaced(x.shape, axis, count)
    return _view("slice", x, shape, axis=axis % x.rank, start=plain(start), step=step)


def select(x: Node, axis: int, index: Dim) -> Node:
    return reshape(narrow(x, axis, index, 1), replaced(x.shape, axis))


def unfold(x: Node, axis: int, size: Dim, step: int) -> Node:
    shape = (*replaced(x.shape, axis, (x.shape[axis] - size) // step + 1), size)
    return _view("unfold", x, shape, axis=axis % x.rank, step=step)


def concat(parts: Sequence[Node], axis: int) -> Node:
    dtype = widest(parts)
    parts = [cast(part, dtype) for part in parts if part.shape[axis] != 0] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    shape = replaced(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    return Node("concat", tuple(parts), shape, dtype, {"axis": axis % len(shape)})


def pad(x: Node, axis: int, before: Dim, after: Dim, value: float = 0) -> Node:
    if before == 0 and after == 0:
        return x
    shape = replaced(x.shape, axis, before + x.shape[axis] + after)
    attributes = {"axis": axis % x.rank, "before": before, "after": after, "value": value}
    return Node("pad", (x,), shape, x.dtype, attributes)


def reduce(kind: str, x: Node, axes: Iterable[int]) -> Node:
    """It keeps the axes, with size 1."""
    gone = sorted({axis % x.rank for axis in axes if x.rank and x.shape[axis] != 1})
    shape = tuple(1 if axis in gone else n for axis, n in enumerate(x.shape))
    dtype = {"mean": "f32", "sum": "f32" if x.dtype == "f32" else "i64"}.get(kind, x.dtype)
    if not gone:
        return cast(x, dtype)
    return Node("reduce", (x,), shape, dtype, {"kind": kind, "axes": gone})


def along(x: Node, axis: int, rank: int) -> Node:
    """A vector, shaped to broadcast along one axis."""
    return reshape(x, (*x.shape, *[1] * (rank - 1 - axis % rank)))


def cumsum(x: Node, axis: int) -> Node:
    dtype = "f32" if x.dtype == "f32" else "i64"
    if uniform(x) is not None:
        counts = along(add(arange(x.shape[axis]), 1), axis, x.rank)
        return expand(mul(counts, as_node(uniform(x), dtype)), x.shape)
    return Node("cumsum", (x,), x.shape, dtype, {"axis": axis % x.rank})


def index_select(x: Node, axis: int, indices: Node) -> Node:
    shape = replaced(x.shape, axis, *indices.shape)
    if uniform(x) is not None:
        return full(shape, uniform(x), x.dtype)
    return Node("index_select", (x, indices), shape, x.dtype, {"axis": axis % x.rank})


def take_along(x: Node, axis: int, indices: Node) -> Node:
    shape = broadcast(replaced(x.shape, axis, 1), indices.shape)
    return Node("take_along", (x, indices), shape, x.dtype, {"axis": axis % x.rank})


def matmul(a: Node, b: Node) -> Node:
    """Of operands that have two axes or more."""
    shape = (*broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    return Node("matmul", (a, b), shape, "f32")


def normalize(kind: str, x: Node, eps: float, weight: Any = None, bias: Any = None) -> Node:
    return Node("normalize", (x, weight, bias), x.shape, "f32", {"kind": kind, "eps": eps})


def least(a: Dim, b: Dim) -> Dim:
    return plain(sympy.Min(a, b))


def most(a: Dim, b: Dim) -> Dim:
    return plain(sympy.Max(a, b))


def count(dims: Iterable[Dim]) -> Dim:
    return plain(math.prod(dims))
