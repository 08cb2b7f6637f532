"""Walks an exported graph, and lowers each op by the table.

An op whose operands are all constants is computed here, once. An op that cannot be lowered becomes
a "refused" node, so that the walk goes on and `refuse` can list them all.
"""

from __future__ import annotations

import functools
import inspect
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.fx.node import map_aggregate, map_arg

from ballast.models._file import unsupported
from ballast.torch import _build as b
from ballast.torch._aten_complex import Complex, lower_complex
from ballast.torch._graph import CannotLowerError, Node, attribute_to, is_open, ordered, plain
from ballast.torch._table import rule_for

MODULE_PATH = "ballast_module_path"
"""An annotation that says which module an op is from, where the trace itself cannot."""

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_HALVES = {torch.float16: "f16", torch.bfloat16: "bf16"}
_NARROW_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.uint16)
_CASTS = ("to", "_to_copy", "type_as")
_MOST_PATHS = 3


def lower(exported: Any, weights: Mapping[str, Node]) -> list[Node]:
    """The outputs. The inputs are numbered; `weights` stand in for parameters and buffers."""
    held = {**exported.state_dict, **exported.constants}
    nodes = [node for node in exported.graph.nodes if node.op == "placeholder"]
    sources: list[Any] = []
    count = 0
    for spec, node in zip(exported.graph_signature.input_specs, nodes, strict=True):
        if spec.target is None:
            value = node.meta["val"]
            sources.append(
                Node("input", (), shape_of(value), b.dtype_of(value.dtype), {"index": count})
            )
            count += 1
        else:
            sources.append(weights.get(spec.target) or _from_torch(held[spec.target].detach()))
    has_halves = any(node.meta["val"].dtype in _HALVES for node in nodes)
    return _Walk(rounds=not has_halves).graph(exported.graph_module, sources)


def refuse(name: str, reasons: Iterable[tuple[Node, str]]) -> None:
    """Raises one error that lists these nodes' ops and modules, if there are any."""
    paths: defaultdict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for node, reason in reasons:
        op, _, path = node.origin.partition(" ")
        paths[op, reason][path or "the top module"] = None
    if paths:
        lines = [f"  {op} in {_listed([*each])}: {reason}" for (op, reason), each in paths.items()]
        raise unsupported("\n".join([f"{name} has ops that cannot be lowered:", *lines]))


def refused(outputs: Sequence[Node]) -> list[tuple[Node, str]]:
    return [(n, n["reason"]) for n in ordered(outputs) if n.op == "refused" and n["reason"]]


def _listed(paths: Sequence[str]) -> str:
    """Of those that differ only in their layers' numbers, the first few stand for the rest."""
    alike: defaultdict[str, list[str]] = defaultdict(list)
    for path in paths:
        alike["".join(c for c in path if not c.isdigit())].append(path)
    shown = [path for each in alike.values() for path in each[: _MOST_PATHS * 4]]
    return ", ".join(shown) + (
        f" and {len(paths) - len(shown)} more" if len(shown) < len(paths) else ""
    )


def shape_of(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [*map(shape_of, value)]
    return tuple(map(_number, getattr(value, "shape", ())))


def _number(value: Any) -> Any:
    if not isinstance(value, _SYMBOLIC):
        return value
    expression = value.node.expr
    return float(expression) if getattr(expression, "is_Float", False) else plain(expression)


def _from_torch(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [*map(_from_torch, value)]
    if value.is_complex():
        return Complex(*map(b.constant, torch.view_as_real(value.resolve_conj()).unbind(-1)))
    return b.constant(value)


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in _leaves(item)]
    return [value]


def _is_constant(x: Any) -> bool:
    if isinstance(x, Node):
        return not x.varies and (x.args[0] if x.op == "expand" else x).op == "constant"
    return not is_open(x)


def _origin(node: Any) -> str:
    path, _ = [("", ""), *node.meta.get("nn_module_stack", {}).values()][-1]
    op = str(node.target).removesuffix(".default")
    name = op if isinstance(node.target, torch._ops.OpOverload) else node.target.__name__
    path = node.meta.get("custom", {}).get(MODULE_PATH, path.removeprefix("module").lstrip("."))
    return f"{name} {path}"


@functools.cache
def _takes_shape(rule: Callable[..., Any]) -> bool:
    parameter = inspect.signature(rule).parameters.get("shape")
    return parameter is not None and parameter.kind is parameter.KEYWORD_ONLY


class _Walk:
    """A module in 16 bits is computed in F32. With `rounds`, a value in 16 bits is meant to be."""

    def __init__(self, *, rounds: bool) -> None:
        self._rounds = rounds

    def graph(self, module: Any, sources: Sequence[Any]) -> list[Node]:
        values: dict[Any, Any] = {}
        remaining = iter(sources)
        *nodes, output = module.graph.nodes
        for node in nodes:
            if node.op == "placeholder":
                values[node] = next(remaining)
            elif node.op == "get_attr":
                values[node] = getattr(module, node.target)
            else:
                args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = self._call(node, args, kwargs)
        return _leaves(map_arg(output.args[0], values.__getitem__))

    def _call(self, node: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        value = node.meta.get("val")
        if value is None:  # A check.
            return None
        if not isinstance(value, torch.Tensor | list | tuple) and not _depends_on_data(value):
            return _number(value)
        operands = [x for x in _leaves([args, [*kwargs.values()]]) if isinstance(x, Node)]
        try:
            result = self._result(node.target, args, kwargs, value, operands)
        except CannotLowerError as error:
            result = _refusal(value, operands, str(error))
        attribute_to((x for x in _leaves(result) if isinstance(x, Node)), _origin(node))
        return result

    def _result(
        self, op: Any, args: Any, kwargs: Mapping[str, Any], value: Any, operands: Sequence[Node]
    ) -> Any:
        if op is operator.getitem:
            if args[1] >= len(args[0]):
                raise CannotLowerError("only the first result of the op before it is computed")
            return args[0][args[1]]
        if isinstance(op, torch._ops.HigherOrderOperator):
            return self._subgraph(op.__name__, args)
        if any(x.op == "refused" and x["is_sized_by_data"] for x in operands):
            raise CannotLowerError("")
        leaves = _leaves([args, [*kwargs.values()]])
        if all(map(_is_constant, leaves)) and _can_fold(op, args, value):
            return self._folded(op, args, kwargs, value)
        if _depends_on_data(value):
            raise CannotLowerError("it makes a size or a Python number of a tensor's values")
        return self._conformed(_by_table(op, args, kwargs, value), value)

    def _subgraph(self, kind: str, args: tuple[Any, ...]) -> list[Node]:
        places = [i for i, arg in enumerate(args) if isinstance(arg, torch.fx.GraphModule)]
        if kind in ("wrap_with_set_grad_enabled", "wrap_with_autocast"):
            return self.graph(args[places[0]], args[places[0] + 1 :])
        if kind == "cond" and isinstance(args[0], Node):
            yes, no = (self.graph(args[place], args[3]) for place in places)
            if [x.shape for x in yes] == [x.shape for x in no]:
                condition = b.reshape(args[0], ())
                return [b.where(condition, *pair) for pair in zip(yes, no, strict=True)]
        raise CannotLowerError("a program has no control flow")

    def _folded(self, op: Any, args: Any, kwargs: Mapping[str, Any], value: Any) -> Any:
        widens = not self._rounds and not op.is_view
        if _name(op) in _CASTS and args[0].dtype == b.dtype_of(value.dtype) == "f32":
            is_rounded = self._rounds and value.dtype in _HALVES
            if not is_rounded and value.dtype != torch.float64:
                return args[0]  # So 16-bit weights stay as they are.

        def real(x: Any) -> Any:
            if isinstance(x, Node):
                tensor = (x.args[0] if x.op == "expand" else x)["value"].cpu()
                return (tensor.float() if widens and tensor.dtype in _HALVES else tensor).expand(
                    x.shape
                )
            if isinstance(x, torch.dtype) and widens and x in _HALVES:
                return torch.float32
            return torch.device("cpu") if isinstance(x, torch.device) else x

        args, kwargs = map_aggregate((args, kwargs), real)
        try:
            return _from_torch(
                (torch.ops.aten.reshape if op is torch.ops.aten.view.default else op)(
                    *args, **kwargs
                )
            )
        except (RuntimeError, IndexError) as error:
            raise CannotLowerError(str(error)) from None

    def _conformed(self, result: Any, value: Any) -> Any:
        """With the dtype and the spelling of the shape that PyTorch gives it."""
        if isinstance(value, list | tuple):
            return [self._conformed(*pair) for pair in zip(result, value, strict=False)]
        if value.is_complex() != isinstance(result, Complex):
            raise CannotLowerError("it converts between real and complex values")
        if value.is_complex():
            return result
        if value.dtype == torch.float64:
            raise CannotLowerError("a program has no float64")
        result = b.cast(result, b.dtype_of(value.dtype))
        if value.dtype in _NARROW_INTEGERS:
            low, count = torch.iinfo(value.dtype).min, 2 ** torch.iinfo(value.dtype).bits
            result = b.add(b.apply("mod", b.sub(result, low), count), low)
        elif value.dtype in _HALVES and self._rounds:
            result = Node("rounded", (result,), result.shape, "f32", {"to": _HALVES[value.dtype]})
        return b.reshape(result, shape_of(value))


def _name(op: Any) -> str:
    return str(op).split(".")[1]


def _depends_on_data(value: Any) -> bool:
    return any(
        free_unbacked_symbols(x)
        for x in _leaves(value)
        if isinstance(x, (torch.Tensor, *_SYMBOLIC))
    )


def _can_fold(op: Any, args: Sequence[Any], value: Any) -> bool:
    return (
        str(op).startswith("aten.")
        and torch.Tag.nondeterministic_seeded not in op.tags
        and not op._schema.is_mutable
        and not _name(op).endswith(("empty", "empty_like"))
        and not any(isinstance(arg, Complex) for arg in args)
        and not _depends_on_data(value)
    )


def _by_table(op: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], value: Any) -> Any:
    def call(*operands: Any) -> Any:
        rule = rule_for(op)
        if rule is None:
            is_random = torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())
            raise CannotLowerError("it is random" if is_random else "a program has no such op")
        options = {**kwargs, "shape": shape_of(value)} if _takes_shape(rule) else kwargs
        return rule(*operands, **options)

    if any(
        isinstance(x, Complex) for arg in args for x in (arg if isinstance(arg, list) else [arg])
    ):
        return lower_complex(_name(op), args, call)
    return call(*args)


def _refusal(value: Any, operands: Sequence[Node], reason: str) -> Any:
    if isinstance(value, list | tuple):
        return [_refusal(each, operands, reason) for each in value]
    is_complex = isinstance(value, torch.Tensor) and value.is_complex()
    dtype = getattr(value, "dtype", torch.int64)
    held = (
        "f32" if is_complex or dtype.is_floating_point else "bool" if dtype == torch.bool else "i64"
    )
    attributes = {"reason": reason, "is_sized_by_data": _depends_on_data(value)}
    node = Node("refused", tuple(operands), shape_of(value), held, attributes)
    return Complex(node, node) if is_complex else node
