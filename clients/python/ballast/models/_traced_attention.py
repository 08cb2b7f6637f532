"""An attention implementation for `transformers` that shows in a trace as one op.

Some windows exist only in the function that makes a model's mask. So that function is traced too,
at a few queries and all keys, and the lowering reads causality and the window off the result.
"""

from __future__ import annotations

from typing import Any

import torch
import transformers

from ballast.torch import _build as b
from ballast.torch._aten_layers import attention
from ballast.torch._graph import CannotLowerError, Node, Shape
from ballast.torch._table import lowers

NAME = "ballast"
LONGEST_PROBE = 2**20

# These are said by the mask too, or do not bear on the result.
_IGNORED = {
    *("sliding_window", "position_ids", "cache_position", "use_cache", "cache", "past_key_values"),
    *(
        "output_attentions",
        "output_hidden_states",
        "return_dict",
        "deterministic",
        "token_type_ids",
    ),
    *("logits_to_keep", "output_router_logits", "is_packed_sequence"),
}

_LIBRARY = torch.library.Library("ballast", "DEF")
_LIBRARY.define("mask(SymInt queries, SymInt keys, Tensor seen, Tensor? padding) -> Tensor")
_LIBRARY.define(
    "attention(Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? sinks, bool causal,"
    " float? scale, float? soft_cap, str unknown) -> Tensor"
)
torch.library.register_fake(
    "ballast::mask",
    lambda queries, keys, seen, _: seen.new_empty((1, 1, queries, keys), dtype=torch.float32),
)
torch.library.register_fake(
    "ballast::attention", lambda q, k, v, *_: q.new_empty((*q.shape[:-1], v.shape[-1]))
)


def install(model: Any, longest: int) -> None:
    """Has the model use it, for texts of up to `longest` tokens."""
    for module in model.modules():
        if isinstance(config := getattr(module, "config", None), transformers.PreTrainedConfig):
            config._attn_implementation = NAME
            config._ballast_longest = longest


def _queries(longest: int) -> list[int]:
    return sorted({n % longest for n in (0, 1, 37, longest // 7, longest // 2 + 1, -2, -1)})


def _mask(
    *,
    q_length: Any,
    kv_length: Any,
    mask_function: Any,
    config: Any,
    attention_mask: Any = None,
    **_: Any,
) -> Any:
    longest = config._ballast_longest
    queries, keys = torch.tensor(_queries(longest)), torch.arange(longest)
    zero = torch.zeros((1, 1), dtype=torch.int64)
    seen = mask_function(zero, zero, queries[:, None], keys[None, :]).expand(len(queries), longest)
    return torch.ops.ballast.mask(q_length, kv_length, seen, attention_mask)


def _attend(
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Any = None,
    **others: Any,
) -> tuple[Any, None]:
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    unknown = [name for name in others.keys() - _IGNORED if others[name] is not None]
    settings = (
        bool(causal),
        scaling,
        softcap,
        ", ".join(sorted(unknown) + ["dropout"] * bool(dropout)),
    )
    mixed = torch.ops.ballast.attention(query, key, value, attention_mask, s_aux, *settings)
    return mixed.transpose(1, 2).contiguous(), None


transformers.AttentionInterface.register(NAME, _attend)
transformers.AttentionMaskInterface.register(NAME, _mask)


@lowers("ballast.mask")
def _lower_mask(_: Any, __: Any, seen: Node, padding: Node | None, *, shape: Shape) -> Node:
    held = seen.args[0] if seen.op == "expand" else seen
    if held.op != "constant" or (padding is not None and not b.uniform(padding)):
        raise CannotLowerError("the mask depends on the tokens")
    longest = seen.shape[1]
    visible = held["value"].expand(seen.shape)
    distances = torch.tensor(_queries(longest))[:, None] - torch.arange(longest)
    causal, window = not visible[0, 1:].any(), int(visible[-1].sum())
    if not torch.equal(visible, (distances.abs() < window) & ((distances >= 0) | (not causal))):
        raise CannotLowerError("the mask is neither whole, causal nor a sliding window")
    return Node(
        "mask", (), shape, "f32", {"causal": causal, "window": window if window < longest else None}
    )


@lowers("ballast.attention")
def _lower_attention(
    q: Node,
    k: Node,
    v: Node,
    mask: Node | None,
    sinks: Node | None,
    causal: bool,
    scale: float | None,
    soft_cap: float | None,
    unknown: str,
) -> Node:
    if unknown:
        raise CannotLowerError(f"its attention takes {unknown}")
    options = {"causal": causal and mask is None, "scale": scale, "soft_cap": soft_cap}
    if mask is not None and mask.op == "mask":
        options, mask = options | mask.attributes, None
    return attention(q, k, v, mask, sinks, **options)
