"""A layer's mixture of experts: the router, the experts that it chooses, and a shared one."""

from __future__ import annotations

import math
from typing import NamedTuple

from ballast._program import TOKENS, Program, Value
from ballast.models._architecture import Architecture, Mixture
from ballast.models._parts import Tensors, cut, feed_forward, linear


class _Matrices(NamedTuple):
    """One Linear of every expert: a weight that stacks them, or a weight for each."""

    weights: list[str]
    bias: str | None = None


def exact_tensors(a: Architecture) -> list[str]:
    """Those that `quantize` must spare if a file has them: the routers, and stacks of biases."""
    suffixes = {"router": ".weight", "shared_router": ".weight"}
    suffixes |= {part: a.stack_suffixes[1] for part in a.names if part.startswith("stacked_")}
    return [
        a.names[part].format(index) + suffix
        for index, layer in enumerate(a.layers)
        for part, suffix in suffixes.items()
        if layer.routed
    ]


class Experts:
    def __init__(self, tensors: Tensors, a: Architecture, m: Mixture, layer: int) -> None:
        self._architecture = a
        self._mixture = m
        self._router = tensors.linear("router", layer, m.experts, a.width)
        self._choosing_bias = None
        if a.family.sigmoid_router:
            self._choosing_bias = tensors.take(tensors.name("choosing_bias", layer), (m.experts,))
        rows = {"gate": m.width, "up": m.width}
        if tensors.has(tensors.name("stacked_gate_up", layer) + a.stack_suffixes[0]):
            rows = {"gate_up": 2 * m.width}
        shapes = {part: (n, a.width) for part, n in rows.items()} | {"down": (a.width, m.width)}
        self._matrices = {
            part: self._find(tensors, part, layer, shape) for part, shape in shapes.items()
        }
        self._shared = self._shared_router = None
        if m.shared_width:
            self._shared = tensors.feed_forward(layer, m.shared_width, "shared_")
        if m.shared_width and a.family.gates_shared_expert:
            name = f"{tensors.name('shared_router', layer)}.weight"
            self._shared_router = tensors.take(name, (1, a.width), (a.width,))

    def add_to(self, p: Program, x: Value, dtype: str | None) -> Value:
        m = self._mixture
        scales, chosen = self._route(p, linear(p, x, self._router, "f32"))
        y = self._mix(p, x, scales, chosen, dtype)
        if self._shared is None:
            return y
        activation = self._architecture.family.activation
        shared = feed_forward(p, x, self._shared, m.shared_width, activation, dtype)
        if self._shared_router is not None:
            share = p.linear(x, self._shared_router, dtype="f32").sigmoid()
            shared = p.elementwise("mul", shared, share, dtype=dtype)
        return y + shared

    def _find(self, tensors: Tensors, part: str, layer: int, shape: tuple[int, int]) -> _Matrices:
        m = self._mixture
        if part != "gate_up":
            each = [f"{tensors.name(f'expert_{part}', layer, e)}.weight" for e in range(m.experts)]
            if tensors.has(each[0]):
                return _Matrices([tensors.take(name, shape) for name in each])
        stack = f"stacked_{part}"
        weight, bias = (tensors.name(stack, layer) + s for s in self._architecture.stack_suffixes)
        return _Matrices(
            [tensors.take(weight, (m.experts, *shape))],
            tensors.take(bias, (m.experts, shape[0])) if tensors.has_bias(stack, bias) else None,
        )

    def _route(self, p: Program, logits: Value) -> tuple[Value, Value]:
        """Each token's shares, and the experts that get them: both [tokens, chosen]."""
        m = self._mixture
        if self._choosing_bias is not None:
            scores = logits.sigmoid()
            _, chosen = p.top_k(_in_best_groups(p, scores + self._choosing_bias, m), m.chosen)
            scales = p.take_along(scores, chosen)
            if m.renormalizes:
                scales = scales / (scales.sum(-1, keepdims=True) + 1e-20)  # All may be zero.
            return scales * m.scale, chosen
        if not m.renormalizes:
            return p.top_k(p.softmax(logits), m.chosen)
        best, chosen = p.top_k(logits, m.chosen)
        return p.softmax(best), chosen

    def _mix(self, p: Program, x: Value, scales: Value, chosen: Value, dtype: str | None) -> Value:
        """In the form that the server fuses: F32 between the products, and their own sum."""

        def product(part: str) -> Value:
            weights, bias = self._matrices[part]
            return p.routed_linear(x, weights, chosen, bias, dtype="f32")

        if self._mixture.alternating:
            both = product("gate_up")
            gate, up = both[..., ::2], both[..., 1::2]
        elif "gate_up" in self._matrices:
            gate, up = cut(product("gate_up"), [self._mixture.width] * 2)
        else:
            gate, up = product("gate"), product("up")
        weights, bias = self._matrices["down"]
        hidden = self._activate(p, gate, up)
        return p.routed_linear(hidden, weights, chosen, bias, scales=scales, dtype=dtype)

    def _activate(self, p: Program, gate: Value, up: Value) -> Value:
        if self._mixture.clamp is None:
            return p.elementwise(self._architecture.family.activation, gate, up)
        limit, slope = self._mixture.clamp
        gate = gate.clamp(high=limit)
        return gate * (gate * slope).sigmoid() * (up.clamp(-limit, limit) + 1.0)


def _in_best_groups(p: Program, scores: Value, m: Mixture) -> Value:
    """Rules out the experts of all but the groups whose two best scores add up to most."""
    if m.chosen_groups == m.groups:
        return scores
    grouped = scores.reshape(TOKENS, m.groups, m.experts // m.groups)
    _, best = p.top_k(p.top_k(grouped, 2)[0].sum(-1), m.chosen_groups)
    is_best = _one_hot(p, best, m.groups).sum(-2)
    return p.where(is_best[..., None], grouped, -math.inf).reshape(TOKENS, m.experts)


def _one_hot(p: Program, indices: Value, count: int) -> Value:
    return (indices[..., None] == p.arange(count)).astype("f32")
