"""The ops, written once. A `Client` or `Workspace` runs each at once; a `Program` records it.

proto/ballast/v1/program.proto is their full definition.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from ballast import _shapes
from ballast._errors import invalid
from ballast._op import Op, Operand, Options, RoundingWeight
from ballast._shapes import Extent, Shape, ShapeOf
from ballast._tensors import dtype_number
from ballast._weights import weight_name
from ballast.v1 import program_pb2

if TYPE_CHECKING:
    from typing_extensions import Unpack

_T = TypeVar("_T")


def _each(setting: Extent | Sequence[Extent], count: int) -> list[Extent]:
    return list(setting) if isinstance(setting, Sequence) else [setting] * count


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
_REDUCTIONS = _Names("reduction", program_pb2.Reduction)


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
        fp8_activations: bool = False,
        dtype: str | None = None,
        **options: Unpack[Options],
    ) -> _T:
        """x[..., k] weight[n, k]^T + bias[n]. `index` picks one matrix of a 3-D weight.

        With an FP8 weight, `fp8_activations` lets the server round x to FP8 where that is faster.
        """
        attributes = {
            "weight": weight_name(weight),
            "index": index,
            "fp8_activations": fp8_activations or isinstance(weight, RoundingWeight),
        }

        def shape(of: ShapeOf) -> Shape:
            *rows, _ = _shapes.of_weight(of, weight)
            return (*of(x)[:-1], _shapes.product(rows if index is None else rows[-1:]))

        op = Op("linear", {"x": x, "bias": bias}, attributes, shape, dtype)
        return self._apply(op, options)[0]

    def routed_linear(
        self,
        x: Operand,
        weights: str | list[str] | tuple[str, ...],
        indices: Operand,
        bias: Operand = None,
        *,
        scales: Operand = None,
        dtype: str | None = None,
        **options: Unpack[Options],
    ) -> _T:
        """[..., c, n]: `linear` with each of the matrices that indices[..., c] choose for a token.

        `weights` is one weight [matrices, n, k] or a list of [n, k], and `bias` is [matrices, n].
        x is [..., k], or [..., c, k] with a row for each choice. With scales[..., c], the result
        is the weighted sum over the choices, [..., n].
        """
        listed = weights if isinstance(weights, list | tuple) else [weights]
        names = [weight_name(name) for name in listed]

        def shape(of: ShapeOf) -> Shape:
            rows: list[Any] = [_shapes.of_weight(of, name)[-2] for name in names]
            n = None if None in rows else max(rows)
            return (*of(indices), n) if scales is None else (*of(indices)[:-1], n)

        operands = {"weights": names, "x": x, "indices": indices, "bias": bias, "scales": scales}
        return self._apply(Op("routed_linear", operands, {}, shape, dtype), options)[0]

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
        sinks: Operand = None,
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
            sinks: For each head, one more score, which has no value.
        """
        attributes = {
            "causal": causal,
            "scale": scale,
            "window": window,
            "soft_cap": soft_cap,
            "key_lengths": key_lengths,
            "cache": None if cache is None else {"name": cache, "dtype": dtype_number(cache_dtype)},
        }
        operands = {"q": q, "k": k, "v": v, "mask": mask, "sinks": sinks}
        op = Op("attention", operands, attributes, lambda of: (*of(q)[:-1], of(v)[-1]), dtype)
        return self._apply(op, options)[0]

    def elementwise(
        self,
        function: str,
        a: Operand,
        b: Operand = None,
        c: Operand = None,
        *,
        dtype: str | None = None,
        **options: Unpack[Options],
    ) -> _T:
        """function(a), function(a, b) or function(a, b, c), with NumPy's broadcasting.

        Unary: neg, abs, sign, exp, expm1, log, log1p, sqrt, rsqrt, sin, cos, tanh, erf, sigmoid,
        softplus, relu, silu, gelu, gelu_tanh, floor, ceil, round, not, and cast (to `dtype`).
        Binary: add, sub, mul, div, floor_div, mod, min, max, pow, eq, ne, lt, le, gt, ge, and, or,
        xor, swiglu, geglu, geglu_tanh. Ternary: where, clamp.
        """

        def shape(of: ShapeOf) -> Shape:
            return _shapes.broadcast(of(a), of(b), of(c))

        operands = {"a": a, "b": b, "c": c}
        op = Op("elementwise", operands, {"function": _FUNCTIONS[function]}, shape, dtype)
        return self._apply(op, options)[0]

    def where(self, condition: Operand, a: Operand, b: Operand, **options: Unpack[Options]) -> _T:
        """`a` where the condition is not zero, and `b` elsewhere."""
        return self.elementwise("where", condition, a, b, **options)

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
        return self._apply(Op("normalize", operands, attributes, lambda of: of(x), dtype), options)[
            0
        ]

    def softmax(
        self,
        x: Operand,
        *,
        scale: float | None = None,
        dtype: str | None = None,
        **options: Unpack[Options],
    ) -> _T:
        """softmax(scale * x) over the last axis."""
        return self._apply(
            Op("softmax", {"x": x}, {"scale": scale}, lambda of: of(x), dtype), options
        )[0]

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
        frequencies: Operand = None,
        amplitude: float | None = None,
        dtype: str | None = None,
        **options: Unpack[Options],
    ) -> _T:
        """Rotary position embedding of x[tokens, ..., size].

        Pair i is (2i, 2i + 1), or with `split_halves` (i, i + rotary_size / 2). It turns by
        position * frequency_scale * frequencies[i] / factors[i], and is multiplied by `amplitude`.
        The frequencies are by default base^(-2i / rotary_size).
        """
        operands = {"x": x, "positions": positions, "factors": factors, "frequencies": frequencies}
        attributes = {
            "base": base,
            "frequency_scale": frequency_scale,
            "rotary_size": rotary_size,
            "split_halves": split_halves,
            "amplitude": amplitude,
        }
        return self._apply(Op("rope", operands, attributes, lambda of: of(x), dtype), options)[0]

    def gather(
        self, indices: Operand, weight: str, *, dtype: str | None = None, **options: Unpack[Options]
    ) -> _T:
        """Rows of a weight in any format, decoded to F32 by default: [...] to [..., columns]."""

        def shape(of: ShapeOf) -> Shape:
            return (*of(indices), _shapes.of_weight(of, weight)[-1])

        op = Op("gather", {"indices": indices}, {"weight": weight_name(weight)}, shape, dtype)
        return self._apply(op, options)[0]

    def pool(
        self, kind: str, x: Operand, *, dtype: str | None = None, **options: Unpack[Options]
    ) -> _T:
        """The "first", "last", "mean", "max" or "sum" row of each sequence.

        It takes [tokens, ...] to [sequences, ...].
        """
        attributes = {"kind": _POOLINGS[kind]}
        op = Op("pool", {"x": x}, attributes, lambda of: (_shapes.SEQUENCES, *of(x)[1:]), dtype)
        return self._apply(op, options)[0]

    def argmax(self, x: Operand, **options: Unpack[Options]) -> _T:
        """The I32 index of the largest along the last axis."""
        return self._apply(Op("argmax", {"x": x}, {}, lambda of: of(x)[:-1]), options)[0]

    def top_k(self, x: Operand, k: int, **options: Unpack[Options]) -> tuple[_T, _T]:
        """The `k` largest along the last axis, in descending order, and their I32 indices."""
        op = Op("top_k", {"x": x}, {"k": k}, lambda of: (*of(x)[:-1], k))
        values, indices = self._apply(op, options)
        return values, indices

    def sample(
        self,
        x: Operand,
        settings: Operand,
        seeds: Operand,
        *,
        mask: Operand = None,
        prompt: Operand = None,
        written: Operand = None,
        **options: Unpack[Options],
    ) -> tuple[_T, _T, _T]:
        """A token drawn from each row of logits x, its log-probability, and log(sum(exp(row))).

        Each row has F32 `settings`, as in `Sampling`, and an I64 seed. It may have I32 lists of
        tokens for the penalties, padded with -1, and an I32 `mask` with a bit for each token.
        """
        operands = {"x": x, "settings": settings, "seeds": seeds}
        operands |= {"mask": mask, "prompt": prompt, "written": written}
        op = Op("sample", operands, {}, lambda of: of(x)[:1])
        tokens, log_probabilities, log_sums = self._apply(op, options)
        return tokens, log_probabilities, log_sums

    def matmul(
        self, a: Operand, b: Operand, *, dtype: str | None = None, **options: Unpack[Options]
    ) -> _T:
        """a[..., m, k] b[..., k, n], as in NumPy. For a weight [n, k], `linear` is faster."""

        def shape(of: ShapeOf) -> Shape:
            columns = of(b)[-1:] if len(of(b)) > 1 else ()
            return (*_shapes.broadcast(of(a)[:-2], of(b)[:-2]), *of(a)[-2:-1], *columns)

        return self._apply(Op("matmul", {"a": a, "b": b}, {}, shape, dtype), options)[0]

    def convolution(
        self,
        x: Operand,
        weight: Operand,
        bias: Operand = None,
        *,
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        dtype: str | None = None,
        **options: Unpack[Options],
    ) -> _T:
        """PyTorch's conv1d or conv2d, of x[batch, channels, ...]. One number serves every axis."""

        def shape(of: ShapeOf) -> Shape:
            (batch, _, *sizes), (outputs, _, *kernel) = of(x), of(weight)
            settings = (_each(each, len(sizes)) for each in (stride, padding, dilation))
            return (batch, outputs, *map(_shapes.windows, sizes, kernel, *settings))

        settings = {"stride": stride, "padding": padding, "dilation": dilation}
        attributes = {name: _each(each, 1) for name, each in settings.items()} | {"groups": groups}
        operands = {"x": x, "weight": weight, "bias": bias}
        return self._apply(Op("convolution", operands, attributes, shape, dtype), options)[0]

    def reduce(
        self,
        kind: str,
        x: Operand,
        axis: int | Sequence[int] | None = None,
        *,
        keepdims: bool = False,
        dtype: str | None = None,
        **options: Unpack[Options],
    ) -> _T:
        """The "sum", "mean", "max" or "min" over some axes, by default all."""
        axes = [] if axis is None else [axis] if isinstance(axis, int) else list(axis)
        if axis is not None and not axes:
            raise invalid(f"there is no axis to take the {kind} over")

        def shape(of: ShapeOf) -> Shape:
            gone = {each % len(of(x)) for each in axes or range(len(of(x)))}
            return tuple(
                1 if i in gone else n for i, n in enumerate(of(x)) if keepdims or i not in gone
            )

        attributes = {"kind": _REDUCTIONS[kind], "axes": axes, "keep_axes": keepdims}
        return self._apply(Op("reduce", {"x": x}, attributes, shape, dtype), options)[0]

    def cumsum(
        self, x: Operand, axis: int = -1, *, dtype: str | None = None, **options: Unpack[Options]
    ) -> _T:
        op = Op("cumsum", {"x": x}, {"axis": axis}, lambda of: of(x), dtype)
        return self._apply(op, options)[0]

    def index_select(
        self, x: Operand, indices: Operand, *, axis: int = 0, **options: Unpack[Options]
    ) -> _T:
        """NumPy's `take`: the axes of `indices` stand in for `axis`."""

        def shape(of: ShapeOf) -> Shape:
            return _shapes.replace(of(x), axis, *of(indices))

        op = Op("index_select", {"x": x, "indices": indices}, {"axis": axis}, shape)
        return self._apply(op, options)[0]

    def take_along(
        self, x: Operand, indices: Operand, *, axis: int = -1, **options: Unpack[Options]
    ) -> _T:
        """NumPy's `take_along_axis`, which PyTorch calls `gather`."""

        def shape(of: ShapeOf) -> Shape:
            return _shapes.broadcast(_shapes.replace(of(x), axis, 1), of(indices))

        op = Op("take_along", {"x": x, "indices": indices}, {"axis": axis}, shape)
        return self._apply(op, options)[0]

    def concat(self, parts: Sequence[Operand], *, axis: int = -1, **options: Unpack[Options]) -> _T:
        def shape(of: ShapeOf) -> Shape:
            return _shapes.replace(of(parts[0]), axis, _shapes.total(of(p)[axis] for p in parts))

        return self._apply(Op("concat", {"parts": parts}, {"axis": axis}, shape), options)[0]

    def pad(
        self,
        x: Operand,
        widths: Sequence[tuple[Extent, Extent]],
        value: float = 0,
        **options: Unpack[Options],
    ) -> _T:
        """`widths` has how many go before and after, for each of x's last axes."""

        def shape(of: ShapeOf) -> Shape:
            added = [()] * (len(of(x)) - len(widths)) + list(widths)
            pairs = zip(of(x), added, strict=True)
            return tuple(_shapes.total((n, *more)) if any(more) else n for n, more in pairs)

        attributes = {
            "before": [w[0] for w in widths],
            "after": [w[1] for w in widths],
            "value": value,
        }
        return self._apply(Op("pad", {"x": x}, attributes, shape), options)[0]

    def reshape(self, x: Operand, shape: Sequence[Extent], **options: Unpack[Options]) -> _T:
        """One dimension may be -1. If x has a tokens axis, it goes there."""
        op = Op("reshape", {"x": x}, {"shape": shape}, lambda of: _shapes.reshaped(of(x), shape))
        return self._apply(op, options)[0]

    def slice(
        self,
        x: Operand,
        start: Extent = 0,
        stop: Extent | None = None,
        step: int | None = None,
        *,
        axis: int = -1,
        **options: Unpack[Options],
    ) -> _T:
        """x[start:stop:step] along `axis`. Both ends must lie within it."""

        def shape(of: ShapeOf) -> Shape:
            return _shapes.replace(of(x), axis, _shapes.sliced(of(x)[axis], start, stop, step or 1))

        attributes = {"axis": axis, "start": start, "stop": stop, "step": step}
        return self._apply(Op("slice", {"x": x}, attributes, shape), options)[0]

    def select(self, x: Operand, index: Extent, *, axis: int = 0, **options: Unpack[Options]) -> _T:
        """x[index] along `axis`, which it removes."""
        attributes = {"axis": axis, "index": index}
        op = Op("select", {"x": x}, attributes, lambda of: _shapes.replace(of(x), axis))
        return self._apply(op, options)[0]

    def unsqueeze(self, x: Operand, axis: int, **options: Unpack[Options]) -> _T:
        """Adds an axis of size 1, which is `axis` of the result."""

        def shape(of: ShapeOf) -> Shape:
            place = axis % (len(of(x)) + 1)
            return (*of(x)[:place], 1, *of(x)[place:])

        return self._apply(Op("unsqueeze", {"x": x}, {"axis": axis}, shape), options)[0]

    def transpose(
        self, x: Operand, first: int = -2, second: int = -1, **options: Unpack[Options]
    ) -> _T:
        """Exchanges two axes."""

        def shape(of: ShapeOf) -> Shape:
            sizes = list(of(x))
            sizes[first], sizes[second] = sizes[second], sizes[first]
            return tuple(sizes)

        op = Op("transpose", {"x": x}, {"first": first, "second": second}, shape)
        return self._apply(op, options)[0]

    def permute(self, x: Operand, axes: Sequence[int], **options: Unpack[Options]) -> _T:
        """Axis i of the result is axes[i] of x."""
        op = Op("permute", {"x": x}, {"axes": axes}, lambda of: tuple(of(x)[i] for i in axes))
        return self._apply(op, options)[0]

    def expand(self, x: Operand, shape: Sequence[Extent], **options: Unpack[Options]) -> _T:
        """Broadcasts x to `shape`, which may have `TOKENS`."""
        op = Op("expand", {"x": x}, {"shape": shape}, lambda of: _shapes.expanded(of(x), shape))
        return self._apply(op, options)[0]

    def unfold(
        self, x: Operand, size: Extent, step: int = 1, *, axis: int = -1, **options: Unpack[Options]
    ) -> _T:
        """Windows along `axis`, which comes to count them. A new last axis runs within each."""

        def shape(of: ShapeOf) -> Shape:
            return (*_shapes.replace(of(x), axis, _shapes.windows(of(x)[axis], size, step)), size)

        op = Op("unfold", {"x": x}, {"axis": axis, "size": size, "step": step}, shape)
        return self._apply(op, options)[0]
