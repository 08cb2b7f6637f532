"""Finds, by data flow, the small ops that together are one of the server's tuned ones.

Each pattern takes a node whose operands have been through the patterns already, and returns its
replacement or None. What no pattern matches is still right, only slower.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.polynomial import Polynomial
from numpy.typing import NDArray

from ballast.torch import _build as b
from ballast.torch._graph import Node, is_open, ordered, rewrite

_GATED = {"silu": "swiglu", "gelu": "geglu", "gelu_tanh": "geglu_tanh"}
_GELU_ARGUMENTS = {
    "erf": ("gelu", [0, math.sqrt(0.5)]),
    "tanh": ("gelu_tanh", [0, math.sqrt(2 / math.pi), 0, 0.044715 * math.sqrt(2 / math.pi)]),
}
_MOST_FACTORS = 6


def recognize(outputs: Sequence[Node]) -> list[Node]:
    patterns = (_norm, _affine, _activation, _gated, _shared_heads, _rope, _partial_rope)

    def rule(node: Node) -> Node | None:
        return next(filter(None, (pattern(node) for pattern in patterns)), None)

    return rewrite(outputs, rule)


def _is(x: Any, *ops: str) -> bool:
    return isinstance(x, Node) and x.op in ops


def _both_ways(node: Node, op: str) -> Iterator[tuple[Any, Any]]:
    if node.op == op:
        yield from (node.args, node.args[::-1])


def _factors(x: Any, depth: int = 2) -> list[Any]:
    """What it is the product of."""
    if depth and _is(x, "mul"):
        return [factor for arg in x.args for factor in _factors(arg, depth - 1)]
    if depth and _is(x, "div") and not isinstance(x.args[1], Node) and x.args[1]:
        return [*_factors(x.args[0], depth - 1), 1 / x.args[1]]
    return [x]


def _mean_of(x: Any) -> Node | None:
    """What it is the mean of, over the last axis."""
    is_mean = _is(x, "reduce") and (x["kind"], x["axes"]) == ("mean", [x.rank - 1])
    return x.args[0] if is_mean else None


def _root_mean_square(variance: Node) -> tuple[Node, float] | None:
    """x and eps, of mean(x * x) + eps."""
    mean, eps = variance.args if _is(variance, "add") else (variance, 0.0)
    squares = _mean_of(mean)
    if squares is None or isinstance(eps, Node) or not _is(squares, "mul"):
        return None
    return (squares.args[0], float(eps)) if squares.args[0] is squares.args[1] else None


def _norm(node: Node) -> Node | None:
    """x * rsqrt(mean(x * x) + eps), or x / sqrt(...). It is a layer norm if x is centred."""
    forms = [(top, root) for top, root in _both_ways(node, "mul") if _is(root, "rsqrt")]
    forms += [node.args] if node.op == "div" and _is(node.args[1], "sqrt") else []
    for top, root in forms:
        x, eps = _root_mean_square(root.args[0]) or (None, 0.0)
        factors = [top] if top is x else _factors(top, 1)
        if x is None or x.dtype != "f32" or x not in factors:
            continue
        factors.remove(x)
        is_centred = x.op == "sub" and _mean_of(x.args[1]) is x.args[0]
        normal = b.normalize("layer", x.args[0], eps) if is_centred else b.normalize("rms", x, eps)
        scaled = b.mul(normal, factors[0]) if factors else normal
        return _affine(scaled) or scaled
    return None


def _column_values(x: Any, like: Node) -> Node | None:
    """As a vector, if it is the same in every run and has one value for each column."""
    if not isinstance(x, Node) or x.varies or x.dtype != "f32" or not 0 < x.rank <= like.rank:
        return None
    fits = b.count(x.shape) == x.shape[-1] == like.shape[-1]
    return b.reshape(x, x.shape[-1:]) if fits else None


def _affine(node: Node) -> Node | None:
    """A norm's weight and bias, and a Linear's bias."""
    for x, other in [*_both_ways(node, "mul"), *_both_ways(node, "add")]:
        if _is(x, "normalize", "linear") and (vector := _column_values(other, x)):
            source, weight, bias = x.args
            if bias is None and (node.op == "add" or weight is None):
                args = (source, weight, vector) if node.op == "add" else (source, vector, None)
                return Node(x.op, args, x.shape, "f32", x.attributes)
    return None


def _polynomial(y: Any, x: Node, depth: int = _MOST_FACTORS) -> Any:
    """y as a polynomial of x, or None."""
    if y is x or not isinstance(y, Node):
        return Polynomial(np.array([0, 1] if y is x else [y]))
    if (
        not depth
        or y.op not in ("add", "mul", "div")
        or (y.op == "div" and isinstance(y.args[1], Node))
    ):
        return None
    left, right = (_polynomial(arg, x, depth - 1) for arg in y.args)
    if left is None or right is None:
        return None
    return left + right if y.op == "add" else left * right if y.op == "mul" else left / y.args[1]


def _activation(node: Node) -> Node | None:
    """x * sigmoid(x), and 0.5 * x * (1 + erf(...)) or (1 + tanh(...))."""
    for x, gate in _both_ways(node, "mul"):
        if _is(gate, "sigmoid") and gate.args[0] is x:
            return b.apply("silu", x)
    for depth in (2, 1):
        for x, other in _both_ways(node, "mul") if depth == 1 else [(None, node)]:
            factors = _factors(other, 2) if x is None else [x, *_factors(other, 1)]
            nodes = [each for each in factors if isinstance(each, Node)]
            scale = math.prod(each for each in factors if not isinstance(each, Node))
            if len(nodes) == 2 and scale == 0.5 and (found := _gelu(*nodes) or _gelu(*nodes[::-1])):
                return found
    return None


def _gelu(x: Node, gate: Node) -> Node | None:
    if gate.op != "add" or gate.args[1] != 1 or gate.args[0].op not in _GELU_ARGUMENTS:
        return None
    function, wanted = _GELU_ARGUMENTS[gate.args[0].op]
    found = _polynomial(gate.args[0].args[0], x)
    if found is None or len(found.coef) != len(wanted):
        return None
    return b.apply(function, x) if np.allclose(found.coef, wanted, rtol=1e-6, atol=0) else None


def _gated(node: Node) -> Node | None:
    for gate, up in _both_ways(node, "mul"):
        if _is(gate, *_GATED) and isinstance(up, Node) and up.shape == gate.shape:
            return b.apply(_GATED[gate.op], gate.args[0], up)
    return None


def _unrepeated(x: Node) -> Node:
    """x[batch, heads, tokens, size], before each of its heads was repeated."""
    if x.op == "reshape" and x.args[0].op == "expand":
        spread, (source,) = x.args[0], x.args[0].args
        is_repeated = source.rank == 5 and source.shape == b.replaced(spread.shape, 2, 1)
        if is_repeated and b.replaced(x.shape, 1) == (spread.shape[0], *spread.shape[3:]):
            return b.select(source, 2, 0)
    return x.args[0] if x.op == "expand" and x.args[0].shape == b.replaced(x.shape, 1, 1) else x


def _shared_heads(node: Node) -> Node | None:
    if node.op != "attention":
        return None
    q, k, v, *rest = node.args
    keys, values = _unrepeated(k), _unrepeated(v)
    if keys is k or keys.shape[1] != values.shape[1]:
        return None
    return Node("attention", (q, keys, values, *rest), node.shape, "f32", node.attributes)


# RoPE has many spellings. All are linear in x, by tables that are sines and cosines of multiples
# of the positions. So any part of a graph with that form is tried on numbers, to see if it is one.

_LINEAR_OPS = {"add", "sub", "mul", "neg", "concat", "reshape", "permute", "expand", "slice"}
_TABLE_OPS = _LINEAR_OPS | {"sin", "cos", "cast", "constant"}
_MOST_ROPE_OPS = 32
_PROBES = np.array([1, 0, 2, 37, 1000, 123457])
_OTHER_SIZE = 2
_FUNCTIONS: dict[str, Any] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "sin": np.sin,
    "cos": np.cos,
    "cast": np.asarray,
}


def _is_whole(x: Node) -> bool:
    return x.varies and x.dtype != "f32" and x.op not in ("reshape", "expand", "permute")


def _positions_of(table: Node) -> Node | None:
    """The one vector of integers that it is computed from, if it is such a table."""
    found: set[Node] = set()
    stack, budget = [table], 4 * _MOST_ROPE_OPS
    while stack:
        node, budget = stack.pop(), budget - 1
        if _is_whole(node):
            found.add(node)
        elif node.op not in _TABLE_OPS or not budget:
            return None
        else:
            stack += node.operands
    positions = found.pop() if len(found) == 1 else None
    is_vector = (
        positions and positions.dtype != "bool" and sum(n != 1 for n in positions.shape) == 1
    )
    return positions if is_vector else None


def _rotated(y: Node) -> Iterator[tuple[Node, Node]]:
    """Each x of y's shape that y is linear in, by tables of one vector of positions, with that."""
    positions: set[Node] = set()
    inside: set[Node] = set()
    frontier = [y]
    while frontier and len(inside) < _MOST_ROPE_OPS:
        node = frontier.pop(0)
        if node.op not in _LINEAR_OPS:
            return
        inside.add(node)
        tables = {x: _positions_of(x) for x in node.operands}
        data = [x for x in node.operands if not tables[x]]
        if len(data) != (1 if node.op == "mul" else len(node.args)):
            return
        positions.update(filter(None, tables.values()))
        frontier = sorted({*frontier, *data}, key=lambda x: -x.depth)
        if len(frontier) == len(positions) == 1 and frontier[0].shape == y.shape:
            yield frontier[0], next(iter(positions))


def _evaluate(y: Node, given: dict[Node, NDArray[Any]], sizes: dict[Any, int]) -> NDArray[Any]:
    values = dict(given)
    for node in ordered([y], stop=given.__contains__):
        if node in given:
            continue
        args = [values[x] if isinstance(x, Node) else x for x in node.args]
        shape = _shape_at(node, sizes)
        if node.op == "constant":
            values[node] = node["value"].double().cpu().numpy()
        elif node.op == "slice":
            places = node["start"] + node["step"] * np.arange(shape[node["axis"]])
            values[node] = args[0].take(places, node["axis"])
        elif node.op == "concat":
            values[node] = np.concatenate(args, node["axis"])
        elif node.op == "permute":
            values[node] = args[0].transpose(node["axes"])
        elif node.op in ("reshape", "expand"):
            values[node] = (np.reshape if node.op == "reshape" else np.broadcast_to)(args[0], shape)
        else:
            values[node] = _FUNCTIONS[node.op](*args)
    return values[y]


def _shape_at(x: Node, sizes: dict[Any, int]) -> list[int]:
    return [int(n.xreplace(sizes)) if is_open(n) else n for n in x.shape]


def _rope(y: Node) -> Node | None:
    if (
        y.op not in ("add", "concat", "reshape")
        or y.rank < 2
        or is_open(y.shape[-1])
        or y.shape[-1] % 2
    ):
        return None
    for x, positions in _rotated(y):
        length = b.count(positions.shape)
        part = ordered([y], stop=lambda node: node in (x, positions))  # noqa: B023
        if y.shape.count(length) != 1 or not getattr(length, "is_Symbol", False):
            continue
        if any(
            node.op == "slice"
            and is_open(node["start"] + node.args[0].shape[node["axis"]] + node.shape[node["axis"]])
            for node in part
            if node is not x
        ):
            continue
        symbols = {s for node in part for n in node.shape if is_open(n) for s in n.free_symbols}
        sizes = dict.fromkeys(symbols, _OTHER_SIZE) | {length: len(_PROBES)}
        probe = np.random.default_rng(0).normal(size=_shape_at(x, sizes))
        result = _evaluate(
            y, {x: probe, positions: _PROBES.reshape(_shape_at(positions, sizes))}, sizes
        )
        axis = y.shape.index(length)
        if found := _rotation(np.moveaxis(probe, axis, 0), np.moveaxis(result, axis, 0)):
            frequencies, options = found
            args = (x, b.reshape(positions, (length,)), b.constant(torch.from_numpy(frequencies)))
            return Node("rope", args, y.shape, "f32", {**options, "axis": axis})
    return None


def _rotation(x: NDArray[Any], y: NDArray[Any]) -> tuple[NDArray[Any], dict[str, Any]] | None:
    """The frequencies and the options of the RoPE that turns x into y at `_PROBES`, if one does."""
    half = x.shape[-1] // 2
    for split_halves, first, second in (
        (True, slice(half), slice(half, None)),
        (False, slice(0, None, 2), slice(1, None, 2)),
    ):
        turns = (y[..., first] + 1j * y[..., second]) / (x[..., first] + 1j * x[..., second])
        turns = turns.reshape(len(_PROBES), -1, half)
        frequencies, amplitude = np.angle(turns[0, 0]), abs(turns[1, 0, 0])
        wanted = amplitude * np.exp(1j * _PROBES[:, None, None] * frequencies)
        if amplitude and np.allclose(turns, wanted, rtol=1e-8, atol=0):
            rounded = float(np.float32(amplitude))
            options = {"split_halves": split_halves, "amplitude": None if rounded == 1 else rounded}
            return frequencies.astype(np.float32), options
    return None


def _partial_rope(node: Node) -> Node | None:
    """concat(rope(x[..., :n]), x[..., n:])"""
    if node.op != "concat" or len(node.args) != 2 or node["axis"] != node.rank - 1:
        return None
    turned, rest = node.args
    if turned.op != "rope" or "rotary_size" in turned.attributes:
        return None
    (first, *tables), size = turned.args, turned.shape[-1]
    if first.op != "slice" or rest.op != "slice" or first.args != rest.args:
        return None
    cuts = [(x["axis"], x["start"], x["step"]) for x in (first, rest)]
    if cuts != [(node["axis"], 0, 1), (node["axis"], size, 1)] or first.args[0].shape != node.shape:
        return None
    options = {**turned.attributes, "rotary_size": size}
    return Node("rope", (first.args[0], *tables), node.shape, "f32", options)


def pack_rope(node: Node) -> Node | None:
    """The op wants its tokens first, and knows their positions if they are the run's."""
    if node.op != "rope":
        return None
    x, positions, frequencies = node.args
    options = dict(node.attributes)
    axis = options.pop("axis")
    front = b.move(x, axis, 0)
    rows = b.reshape(front, [n for n in front.shape[:-2] if n != 1] + list(front.shape[-2:]))
    is_own = (positions.args[0] if positions.op == "cast" else positions).op == "positions"
    args = (rows, None if is_own else positions, frequencies)
    return b.move(
        b.reshape(Node("packed_rope", args, rows.shape, "f32", options), front.shape), 0, axis
    )
