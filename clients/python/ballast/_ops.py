"""The ops, written once. A `Client` or `Workspace` runs each at once; a `Program` records it.

proto/ballast/v1/program.proto is their full definition.
"""

from __future__ import annotations

import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeAlias, TypedDict, TypeVar

from ballast._errors import invalid
from ballast._tensors import dtype_number
from ballast._weights import weight_name
from ballast.v1 import program_pb2

if TYPE_CHECKING:
    from typing_extensions import Unpack

_T = TypeVar("_T")

Operand: TypeAlias = Any
"""A weight's name; an array or a `Kept` (in a program, a `Value`); for `elementwise`, a number."""


@dataclass(frozen=True)
class Kept:
    """A tensor that stays in a workspace, whose calls take it in place of an array."""

    name: str
    dtype: str
    shape: tuple[int, ...]


class Options(TypedDict, total=False):
    """What any computing call takes. In a program they belong to `run`, not to the ops."""

    device: str | None
    """Such as "cuda:1". By default one that has the weights."""
    lengths: Sequence[int] | None
    """Divides the tokens axis into sequences."""
    position: int | None
    """That of each sequence's first token. With a KV cache, by default the workspace's length."""
    keep: str | Mapping[str, str] | None
    """In a workspace: a name to keep the only result under, or one for each output to keep."""
    profile: bool
    """Time each op, for `Client.last_reply`."""


class Op(NamedTuple):
    """One use of an op."""

    kind: str  # Its field of ballast.v1.Op.
    operands: Mapping[str, Operand]  # By field, in the fields' order. None if absent.
    attributes: Mapping[str, object]
    dtype: str | None = None

    @property
    def results(self) -> tuple[str, ...]:
        return ("values", "indices") if self.kind == "top_k" else ("result",)

    def fields(self, source: Callable[[Operand], Mapping[str, object]]) -> dict[str, Any]:
        """The fields of its message. `source` gives those of an operand that is a tensor."""

        def convert(operand: Operand) -> Mapping[str, object]:
            if isinstance(operand, str):
                return {"weight": operand}
            if isinstance(operand, numbers.Real):
                return {"scalar": float(operand)}
            return source(operand)

        fields: dict[str, Any] = dict(self.attributes)
        for name, operand in self.operands.items():
            if name == "parts":
                fields[name] = [convert(part) for part in operand]
            elif operand is not None:
                fields[name] = convert(operand)
        return fields


class _Names:
    """A Protobuf enum, by lower-case names."""

    def __init__(self, what: str, enum: Any) -> None:
        prefix = enum.Name(0).removesuffix("UNSPECIFIED")
        self._what = what
        self._numbers = {name.removeprefix(prefix).lower(): n for name, n in enum.items() if n}

    def __getitem__(self, name: str) -> object:
        if name not in self._numbers:
            raise invalid(f"unknown {self._what} {name!r}: choose from {', '.join(self._numbers)}")
        return self._numbers[name]


_FUNCTIONS = _Names("function", program_pb2.ElementwiseFunction)
_NORMALIZATIONS = _Names("normalization", program_pb2.Normalization)
_POOLINGS = _Names("pooling", program_pb2.Pooling)


class Ops(ABC, Generic[_T]):
    """`dtype`, where an op takes it, is the result's: by default that of the first operand."""

    @abstractmethod
    def _apply(self, op: Op, options: Options) -> Sequence[_T]:
        """The results of `op`."""

    def linear(
        self,
        x: Operand,
        weight: str,
        bias: Operand = None,
        *,
        index: int | None = None,
        dtype: str | None = None,
        **options: Unpack[Options],
    ) -> _T:
        """x[..., k] weight[n, k]^T + bias[n]. `index` picks one matrix of a 3-D weight."""
        attributes = {"weight": weight_name(weight), "index": index}
        return self._apply(Op("linear", {"x": x, "bias": bias}, attributes, dtype), options)[0]

    def attention(
        self,
        q: Operand,
        k: Operand,
        v: Operand,
        *,
        causal: bool = False,
        scale: float | None = None,
        mask: Operand = None,
        window: int | None = None,
        soft_cap: float | None = None,
        key_lengths: Sequence[int] | None = None,
        cache: str | None = None,
        cache_dtype: str = "f16",
        dtype: str | None = None,
        **options: Unpack[Options],
    ) -> _T:
        """softmax(scale q k^T + mask) v, of [batch, heads, tokens, size] or [tokens, heads, size].

        Args:
            causal: A query sees no later key. The last query stands at the last key.
            scale: By default 1 / sqrt(size).
            mask: Boolean (true is seen) or added. It broadcasts to [batch, heads, queries, keys].
            window: A query sees only keys less than this far from it.
            soft_cap: Scores become soft_cap * tanh(score / soft_cap).
            key_lengths: Divides packed keys into sequences, if not as the queries are.
            cache: Names a KV cache of the workspace, to append k and v to and then attend to.
        """
        attributes = {
            "causal": causal,
            "scale": scale,
            "window": window,
            "soft_cap": soft_cap,
            "key_lengths": key_lengths,
            "cache": None if cache is None else {"name": cache, "dtype": dtype_number(cache_dtype)},
        }
        operands = {"q": q, "k": k, "v": v, "mask": mask}
        return self._apply(Op("attention", operands, attributes, dtype), options)[0]

    def elementwise(
        self,
        function: str,
        a: Operand,
        b: Operand = None,
        *,
        dtype: str | None = None,
        **options: Unpack[Options],
    ) -> _T:
        """function(a) or function(a, b), with NumPy's broadcasting.

        Binary: add, sub, mul, div, min, max, pow, swiglu, geglu, geglu_tanh. Unary: neg, abs, exp,
        log, sqrt, rsqrt, tanh, sigmoid, relu, silu, gelu, gelu_tanh, and cast (to `dtype`).
        """
        op = Op("elementwise", {"a": a, "b": b}, {"function": _FUNCTIONS[function]}, dtype)
        return self._apply(op, options)[0]

    def normalize(
        self,
        kind: str,
        x: Operand,
        eps: float = 1e-5,
        weight: Operand = None,
        bias: Operand = None,
        *,
        mean: Operand = None,
        variance: Operand = None,
        dtype: str | None = None,
        **options: Unpack[Options],
    ) -> _T:
        """norm(x) * weight + bias.

        "rms", "layer" and "l2" work on the last axis. "batch" works on each channel of
        x[batch, channels, ...], with the given `mean` and `variance` or else with x's own.
        """
        operands = {"x": x, "weight": weight, "bias": bias, "mean": mean, "variance": variance}
        attributes = {"kind": _NORMALIZATIONS[kind], "epsilon": eps}
        return self._apply(Op("normalize", operands, attributes, dtype), options)[0]

    def softmax(
        self,
        x: Operand,
        *,
        scale: float | None = None,
        dtype: str | None = None,
        **options: Unpack[Options],
    ) -> _T:
        """softmax(scale * x) over the last axis."""
        return self._apply(Op("softmax", {"x": x}, {"scale": scale}, dtype), options)[0]

    def rope(
        self,
        x: Operand,
        positions: Operand = None,
        *,
        base: float = 10000.0,
        frequency_scale: float = 1.0,
        factors: Operand = None,
        rotary_size: int | None = None,
        split_halves: bool = False,
        dtype: str | None = None,
        **options: Unpack[Options],
    ) -> _T:
        """Rotary position embedding of x[tokens, ..., size].

        Pair i turns by position * frequency_scale * base^(-2i / rotary_size) / factors[i]. It is
        (2i, 2i + 1), or with `split_halves` (i, i + rotary_size / 2).
        """
        operands = {"x": x, "positions": positions, "factors": factors}
        attributes = {
            "base": base,
            "frequency_scale": frequency_scale,
            "rotary_size": rotary_size,
            "split_halves": split_halves,
        }
        return self._apply(Op("rope", operands, attributes, dtype), options)[0]

    def gather(
        self, indices: Operand, weight: str, *, dtype: str | None = None, **options: Unpack[Options]
    ) -> _T:
        """Rows of a weight in any format, decoded to F32 by default: [...] to [..., columns]."""
        op = Op("gather", {"indices": indices}, {"weight": weight_name(weight)}, dtype)
        return self._apply(op, options)[0]

    def reshape(self, x: Operand, shape: Sequence[int], **options: Unpack[Options]) -> _T:
        """One dimension may be -1. A tokens axis stays first, and is that one."""
        return self._apply(Op("reshape", {"x": x}, {"shape": shape}), options)[0]

    def slice(
        self,
        x: Operand,
        start: int = 0,
        stop: int | None = None,
        *,
        axis: int = -1,
        **options: Unpack[Options],
    ) -> _T:
        """x[start:stop] along `axis`."""
        op = Op("slice", {"x": x}, {"axis": axis, "start": start, "stop": stop})
        return self._apply(op, options)[0]

    def concat(self, parts: Sequence[Operand], *, axis: int = -1, **options: Unpack[Options]) -> _T:
        return self._apply(Op("concat", {"parts": parts}, {"axis": axis}), options)[0]

    def pool(
        self, kind: str, x: Operand, *, dtype: str | None = None, **options: Unpack[Options]
    ) -> _T:
        """The "first", "last" or "mean" row of each sequence: [tokens, ...] to [sequences, ...]."""
        return self._apply(Op("pool", {"x": x}, {"kind": _POOLINGS[kind]}, dtype), options)[0]

    def argmax(self, x: Operand, **options: Unpack[Options]) -> _T:
        """The I32 index of the largest along the last axis."""
        return self._apply(Op("argmax", {"x": x}, {}), options)[0]

    def top_k(self, x: Operand, k: int, **options: Unpack[Options]) -> tuple[_T, _T]:
        """The `k` largest along the last axis, in descending order, and their I32 indices."""
        values, indices = self._apply(Op("top_k", {"x": x}, {"k": k}), options)
        return values, indices
