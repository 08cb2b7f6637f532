"""Rules for products, norms and attention."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ballast.torch import _build as b
from ballast.torch._aten_views import repeated, transpose
from ballast.torch._build import add, apply, mul, sub, where
from ballast.torch._graph import CannotLowerError, Dim, Node, Shape, is_open, same
from ballast.torch._table import lowers

_LARGEST_HEAD = 576


def _is_matrix(x: Node) -> bool:
    """Whether it is one that the server can hold as a weight."""
    return x.op in ("constant", "weight") and x.rank == 2 and 0 not in x.shape


@lowers("linear")
def linear(x: Node, weight: Node, bias: Node | None = None) -> Node:
    if weight.op == "slice" and weight.args[0].op == "weight" and weight["axis"] == 0:
        whole = linear(x, weight.args[0])
        y = b.narrow(whole, -1, weight["start"], weight.shape[0], weight["step"])
    elif _is_matrix(weight) and x.dtype == "f32":
        shape = (*x.shape[:-1], weight.shape[0])
        if bias is None or (bias.shape == shape[-1:] and not bias.varies):
            return Node("linear", (x, weight, bias), shape, "f32")
        y = linear(x, weight)
    else:
        y = _product(x, transpose(weight))
    return y if bias is None else add(y, bias)


@lowers("matmul", "mm", "bmm", "mv", "dot")
def matmul(x: Node, y: Node) -> Node:
    if _is_matrix(y) and y.op == "constant" and y.dtype == "f32":
        return linear(x, b.constant(y["value"].t()))
    if y.op == "permute" and _is_matrix(y.args[0]):
        return linear(x, y.args[0])
    return _product(x, y)


def _product(x: Node, y: Node) -> Node:
    left = x if x.rank > 1 else b.unsqueeze(x, 0)
    right = y if y.rank > 1 else b.unsqueeze(y, 1)
    if left.shape[-1] == 1:
        product = mul(left, right)
    elif x.dtype == "f32":
        product = b.matmul(left, right)
    else:
        terms = mul(b.unsqueeze(left, -1), b.unsqueeze(right, -3))
        product = b.select(b.reduce("sum", terms, [-2]), -2, 0)
    columns = y.shape[-1:] if y.rank > 1 else ()
    return b.reshape(product, (*product.shape[:-2], *x.shape[-2:-1], *columns))


@lowers("addmm", "baddbmm", "addmv")
def _addmm(bias: Node, x: Node, y: Node, beta: float = 1, alpha: float = 1) -> Node:
    product = mul(matmul(x, y), alpha)
    return add(product, mul(bias, beta)) if beta else product


@lowers("outer")
def _outer(x: Node, y: Node) -> Node:
    return mul(b.unsqueeze(x, 1), y)


@lowers("softmax", "_safe_softmax", "_softmax")
def _softmax(x: Node, dim: int, dtype: Any = None) -> Node:
    rows = b.move(b.cast(x, "f32"), dim, -1)
    return b.move(Node("softmax", (rows,), rows.shape, "f32"), -1, dim)


@lowers("log_softmax", "_log_softmax")
def _log_softmax(x: Node, dim: int, dtype: Any = None) -> Node:
    x = sub(x, b.reduce("max", x, [dim]))
    return sub(x, apply("log", b.reduce("sum", apply("exp", x), [dim])))


def _normalized(kind: str, x: Node, axes: int, eps: float) -> Node:
    """Over the last `axes` axes."""
    rows = b.reshape(x, (*x.shape[: x.rank - axes], b.count(x.shape[x.rank - axes :])))
    return b.reshape(b.normalize(kind, rows, eps), x.shape)


def _affine(x: Node, weight: Node | None, bias: Node | None) -> Node:
    x = x if weight is None else mul(x, weight)
    return x if bias is None else add(x, bias)


def _by_channel(x: Node, *vectors: Node | None) -> list[Any]:
    return [vector and b.along(vector, 1, x.rank) for vector in vectors]


@lowers("layer_norm")
def _layer_norm(
    x: Node, axes: Shape, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Node:
    return _affine(_normalized("layer", x, len(axes), eps), weight, bias)


@lowers("rms_norm")
def _rms_norm(x: Node, axes: Shape, weight: Any = None, eps: float | None = None) -> Node:
    return _affine(_normalized("rms", x, len(axes), 2.0**-23 if eps is None else eps), weight, None)


@lowers("group_norm")
def _group_norm(
    x: Node, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Node:
    grouped = b.reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    normal = b.reshape(_normalized("layer", grouped, x.rank - 1, eps), x.shape)
    return _affine(normal, *_by_channel(x, weight, bias))


def _by_statistics(x: Node, weight: Any, bias: Any, mean: Node, variance: Node, eps: float) -> Node:
    scale = _affine(apply("rsqrt", add(variance, eps)), weight, None)
    mean, scale, bias = _by_channel(x, mean, scale, bias)
    return _affine(sub(x, mean), scale, bias)


def _refuse_updates(statistics: Node | None) -> None:
    if statistics is not None:
        raise CannotLowerError("it is in training mode: call module.eval() first")


@lowers("batch_norm")
def _batch_norm(
    x: Node,
    weight: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    training: bool,
    _: Any,
    eps: float,
    *__: Any,
) -> Node:
    if not training:
        return _by_statistics(x, weight, bias, mean, variance, eps)
    _refuse_updates(mean)
    normal = b.move(_normalized("layer", b.move(x, 1, 0), x.rank - 1, eps), 0, 1)
    return _affine(normal, *_by_channel(x, weight, bias))


@lowers("_native_batch_norm_legit_no_training", "_batch_norm_no_update")
def _frozen_batch_norm(
    x: Node, weight: Any, bias: Any, mean: Node, variance: Node, _: float, eps: float
) -> list[Node]:
    return [_by_statistics(x, weight, bias, mean, variance, eps)]


@lowers("_native_batch_norm_legit.no_stats")
def _batch_norm_without_statistics(
    x: Node, weight: Any, bias: Any, training: bool, momentum: float, eps: float
) -> list[Node]:
    return [_batch_norm(x, weight, bias, None, None, True, momentum, eps)]


@lowers("instance_norm")
def _instance_norm(
    x: Node,
    weight: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    uses_own: bool,
    _: Any,
    eps: float,
    *__: Any,
) -> Node:
    if not uses_own:
        return _by_statistics(x, weight, bias, mean, variance, eps)
    _refuse_updates(mean)
    return _affine(_normalized("layer", x, x.rank - 2, eps), *_by_channel(x, weight, bias))


def _four_axes(x: Node, leading: Sequence[Dim]) -> Node:
    """With one batch axis, for operands that broadcast to `leading` before their last three."""
    last = (1, 1, 1, *x.shape)[-3:]
    return b.reshape(b.expand(x, (*leading, *last)), (b.count(leading), *last))


@lowers("scaled_dot_product_attention")
def _attention(
    q: Node,
    k: Node,
    v: Node,
    attn_mask: Node | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: Any = None,
    enable_gqa: bool = False,
    shape: Shape,
) -> Node:
    if dropout_p:
        raise CannotLowerError("it has dropout, as in training: call module.eval() first")
    if is_open(scale):
        q, scale = mul(q, scale), 1.0
    mask = attn_mask
    if is_causal and not same(q.shape[-2], k.shape[-2]):  # PyTorch aligns the first, not the last.
        seen = apply("le", b.arange(k.shape[-2]), b.along(b.arange(q.shape[-2]), 0, 2))
        mask, is_causal = seen, False
    q = b.expand(q, (*shape[:-1], q.shape[-1]))
    q, k, v = (_four_axes(x, shape[:-3]) for x in (q, k, v))
    if mask is not None:
        is_shared = b.count(mask.shape[:-3]) == 1
        mask = _four_axes(mask, mask.shape[:-3] if is_shared else shape[:-3])
    return b.reshape(attention(q, k, v, mask, causal=is_causal, scale=scale), shape)


def attention(
    q: Node, k: Node, v: Node, mask: Node | None, sinks: Node | None = None, **options: Any
) -> Node:
    """Of [batch, heads, tokens, size]. The options are those of `Program.attention`."""
    if k.shape[1] != v.shape[1] or any(
        is_open(n) or n > _LARGEST_HEAD for n in (q.shape[3], v.shape[3])
    ):
        if sinks or options.get("soft_cap") or options.get("window"):
            raise CannotLowerError(f"its heads are larger than {_LARGEST_HEAD}")
        return _spelled_out_attention(q, k, v, mask, options["causal"], options["scale"])
    if mask is not None and _hides_nothing(mask):
        mask = None
    return Node("attention", (q, k, v, mask, sinks), (*q.shape[:3], v.shape[3]), "f32", options)


def _viewed(x: Any) -> Any:
    while isinstance(x, Node) and x.op in b.VIEWS:
        x = x.args[0]
    return x


def _hides_nothing(mask: Node) -> bool:
    """While it is traced, an encoder of `transformers` spells out even a mask that does not."""
    mask = _viewed(mask)
    if mask.op == "ge":
        places, least = map(_viewed, mask.args)
        return isinstance(places, Node) and places.op == "arange" and b.uniform(least) == 0
    return mask.op == "constant" and bool((mask["value"] == (mask.dtype == "bool")).all())


def _spelled_out_attention(
    q: Node, k: Node, v: Node, mask: Node | None, causal: bool, scale: float | None
) -> Node:
    k, v = (repeated(x, 1, q.shape[1] // x.shape[1], whole=False) for x in (k, v))
    scores = mul(b.matmul(q, transpose(k)), apply("rsqrt", q.shape[3]) if scale is None else scale)
    if causal:
        places = b.arange(q.shape[2])
        scores = where(apply("le", places, b.along(places, 0, 2)), scores, -math.inf)
    if mask is not None:
        scores = where(mask, scores, -math.inf) if mask.dtype == "bool" else add(scores, mask)
    return b.matmul(_softmax(scores, -1), v)


@lowers("_native_multi_head_attention")
def _multi_head_attention(
    q: Node, k: Node, v: Node, width: int, heads: int, *rest: Any, **_: Any
) -> list[Node]:
    """The fast path of `nn.MultiheadAttention`, which Dynamo takes. Its mask marks the hidden."""
    weight, bias, out_weight, out_bias, *optional = rest
    mask, has_shares, is_mean, mask_type = (*optional, *[None] * 4)[:4]
    parts = (
        b.narrow(linear(x, weight, bias), -1, i * width, width) for i, x in enumerate((q, k, v))
    )
    split = [b.move(b.reshape(x, (*x.shape[:2], heads, width // heads)), 2, 1) for x in parts]
    if mask is not None:
        by_key = (mask.shape[0], 1, 1, mask.shape[-1])
        mask = apply("not", b.reshape(mask, by_key) if mask_type == 1 else mask)
    mixed = attention(split[0], split[1], split[2], mask, causal=False, scale=None)
    y = linear(b.reshape(b.move(mixed, 1, 2), q.shape), out_weight, out_bias)
    if has_shares is False:
        return [y]
    scores = mul(b.matmul(split[0], transpose(split[1])), (width // heads) ** -0.5)
    shares = _softmax(scores if mask is None else where(mask, scores, -math.inf), -1)
    return [y, shares if is_mean is False else b.reduce("mean", shares, [1])]


@lowers("_transformer_encoder_layer_fwd")
def _encoder_layer(x: Node, *settings: Any) -> Node:
    """The fast path of `nn.TransformerEncoderLayer`."""
    uses_gelu, norm_first, eps, *weights = settings[6:17]
    mask, mask_type = (*settings[17:], None, None)[:2]

    def attend(y: Node) -> Node:
        return _multi_head_attention(y, y, y, *settings[:6], mask, False, False, mask_type)[0]

    def feed_forward(y: Node) -> Node:
        return linear(
            apply("gelu" if uses_gelu else "relu", linear(y, *weights[4:6])), *weights[6:]
        )

    for block, affine in ((attend, weights[:2]), (feed_forward, weights[2:4])):
        if norm_first:
            x = add(x, block(b.normalize("layer", x, eps, *affine)))
        else:
            x = b.normalize("layer", add(x, block(x)), eps, *affine)
    return x
