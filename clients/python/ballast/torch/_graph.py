"""The graph that ATen ops are lowered to: nodes that are close to a program's ops.

A node has PyTorch's shape, whose open dimensions are SymPy expressions. Every float is "f32". Nodes
are made by the functions of _build.py, and a pass makes a new graph with `rewrite`.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

Dim: TypeAlias = Any
"""A whole number, or a SymPy expression in the sizes of the inputs."""

Shape: TypeAlias = tuple[Dim, ...]


class CannotLowerError(Exception):
    """Says which use of an op has no counterpart in a program."""


@dataclass(eq=False)
class Node:
    """`op` is a function of `elementwise`, another op, or "input", "weight", "constant" or "size".

    An argument is a node, None or, for the elementwise functions, a number.
    """

    op: str
    args: tuple[Any, ...]
    shape: Shape
    dtype: str
    attributes: dict[str, Any] = field(default_factory=dict)
    origin: str = ""  # The ATen op and the module that it came from, for errors.
    varies: bool = field(init=False)  # Whether it depends on the inputs' data or sizes.
    depth: int = field(init=False)  # More than that of any operand.

    def __post_init__(self) -> None:
        self.depth = 1 + max((each.depth for each in self.operands), default=0)
        self.shape = tuple(map(plain, self.shape))
        self.varies = (
            self.op in ("input", "size")
            or any(map(is_open, self.shape))
            or any(each.varies for each in self.operands)
        )

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype}{list(self.shape)}>"

    def __getitem__(self, attribute: str) -> Any:
        return self.attributes[attribute]

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def operands(self) -> list[Node]:
        return [arg for arg in self.args if isinstance(arg, Node)]


def plain(dim: Dim) -> Dim:
    """`dim`, as an int if it is a number."""
    return int(dim) if getattr(dim, "is_Integer", False) else dim


def is_open(dim: Dim) -> bool:
    return bool(getattr(dim, "free_symbols", False))


def same(a: Dim, b: Dim) -> bool:
    """Whether two dimensions are known to be equal."""
    return bool(a == b or (is_open(a) and is_open(b) and (a - b).expand() == 0))


def fixed(dim: Dim, what: str) -> int:
    if is_open(dim):
        raise CannotLowerError(f"{what} must not be open")
    return int(dim)


def ordered(outputs: Iterable[Node], stop: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """What the outputs depend on, each after its operands. It does not look beyond a `stop`."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(node, False) for node in reversed(list(outputs))]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            stack += [] if stop(node) else [(each, False) for each in reversed(node.operands)]
    return order


def attribute_to(nodes: Iterable[Node], origin: str) -> None:
    """Gives an origin to the new nodes that these depend on."""
    for node in ordered(nodes, stop=lambda each: bool(each.origin)):
        node.origin = node.origin or origin


def rewrite(
    outputs: Sequence[Node],
    rule: Callable[[Node], Node | None] = lambda _: None,
    given: Mapping[Node, Node] | None = None,
) -> list[Node]:
    """The graph with each node replaced by what `rule` gives, if anything. Equal nodes become one.

    `rule` sees a node whose operands have been replaced already. `given` has replacements too.
    """
    replaced = dict(given or {})
    known: dict[Hashable, Node] = {}
    for old in ordered(outputs, stop=replaced.__contains__):
        if old in replaced:
            continue
        args = tuple(replaced[arg] if isinstance(arg, Node) else arg for arg in old.args)
        key = _identity(old, args)
        if key not in known:
            node = replace(old, args=args)
            known[key] = rule(node) or node
            attribute_to([known[key]], old.origin)
        replaced[old] = known[key]
    return [replaced[output] for output in outputs]


def _identity(node: Node, args: Sequence[Any]) -> Hashable:
    if node.op == "constant":
        return id(node["value"])
    operands = tuple(arg if isinstance(arg, Node) else repr(arg) for arg in args)
    return node.op, operands, node.shape, node.dtype, repr(node.attributes)
