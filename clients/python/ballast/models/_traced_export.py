"""Traces a folder's model in one of three layouts.

cached    One text's next tokens, through KV caches.
packed    Whole texts, one after another along the tokens axis.
padded    [batch, length] with a mask, for a model that does more across tokens than attend.

The first two are traced as one whole text without a cache, which gives the model's own meaning, and
are accepted only if each token's row can be computed apart from the others but for attention.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from ballast._errors import Error, invalid
from ballast._trace import Trace
from ballast.models import _traced_attention, _traced_layers, _traced_skeleton
from ballast.models._edits import HEAD
from ballast.models._file import ModelFile, unsupported
from ballast.models._traced import Recipe
from ballast.torch import _build as b
from ballast.torch import _rows
from ballast.torch._emit import Emitter
from ballast.torch._export import TRACING, export
from ballast.torch._graph import Dim, Node, is_open, ordered, rewrite
from ballast.torch._lower import lower, refuse, refused
from ballast.torch._patterns import pack_rope, recognize
from ballast.torch._scores import as_attention
from ballast.torch._sizes import Sizes

_EXAMPLE_BATCH, _EXAMPLE_LENGTH = 3, 7
_MOST_LENGTHS_CHECKED = 1024
_LENGTH_SETTINGS = ("max_position_embeddings", "max_target_positions", "n_positions", "max_seq_len")
_MOST_NAMED = 8


class _Call(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: Any, recipe: Recipe, *, padded: bool) -> None:
        super().__init__()
        self.module = model
        self._output = recipe.output
        self._is_encoder = recipe.encoder_alone
        self._taken = _taken(self._callee())
        self.inputs = ["input_ids"]
        self.inputs += ["token_type_ids"] * (recipe.token_types and "token_type_ids" in self._taken)
        self.inputs += ["attention_mask"] * padded

    def _callee(self) -> Any:
        return self.module.get_encoder() if self._is_encoder else self.module

    def forward(self, *tensors: Any) -> Any:
        for tensor in tensors[1:]:
            for size, first in zip(tensor.shape, tensors[0].shape, strict=True):
                torch._check(size == first)
        given = dict(zip(self.inputs, (tensor.long() for tensor in tensors), strict=True))
        mask = given.pop("attention_mask", torch.ones_like(given["input_ids"]))
        extras = {"attention_mask": mask, "use_cache": False}
        given |= {name: extra for name, extra in extras.items() if name in self._taken}
        return self._callee()(**given, return_dict=True)[self._output]


def _taken(model: Any) -> Mapping[str, Any]:
    return inspect.signature(model.forward).parameters


def trace_folder(file: ModelFile, config: Mapping[str, Any], recipe: Recipe) -> dict[str, Any]:
    """What `TracedModel` reads."""
    with TRACING:
        for layout in recipe.layouts[:-1]:
            try:
                return _Tracer(file, config, recipe, layout).trace()
            except Error:
                continue
        return _Tracer(file, config, recipe, recipe.layouts[-1]).trace()


def _refuse_recurrence(config: Any, name: str) -> None:
    """The trace would be refused too, but only after minutes of unrolling such a layer."""
    kinds = getattr(config, "layer_types", None) or ()
    if recurrent := sorted({"linear_attention", "mamba", "hybrid", "hybrid_sliding"} & {*kinds}):
        raise unsupported(
            f"{name} has recurrent layers ({', '.join(recurrent)} in layer_types),"
            " and a workspace keeps only keys and values"
        )


class _Tracer:
    def __init__(
        self, file: ModelFile, config: Mapping[str, Any], recipe: Recipe, layout: str
    ) -> None:
        self._recipe = recipe
        self._layout = layout
        if recipe.encoder_alone:  # One that was saved alone denies that it has a decoder.
            config = {**config, "is_encoder_decoder": True}
        self._model = model = _traced_skeleton.build(file, config, recipe.auto_class)
        self._name = f"{type(model).__name__} of {file.path}"
        if layout == "cached":
            _refuse_recurrence(model.config.get_text_config(), self._name)
            _traced_layers.install(model)
        is_base = recipe.output == "last_hidden_state"
        weights = _traced_skeleton.find_weights(model, file, allows_head=is_base)
        self._weights = {f"module.{path}": node for path, node in weights.items()}
        self._positions = _positions(model)
        self._limits = [*_trained_lengths(model.config.get_text_config())]
        self._limits += [self._positions] if self._positions else []
        switches = [*_freeze_rope(model, long=recipe.long_rope)]
        self._has_long_rope = any(n < min(self._limits, default=math.inf) for n in switches)
        self._limits += switches

    def trace(self) -> dict[str, Any]:
        is_padded = self._layout == "padded"
        self._choose_attention()
        call = _Call(self._model, self._recipe, padded=is_padded)
        shape = (_EXAMPLE_BATCH if is_padded else 1, _EXAMPLE_LENGTH)
        examples = [torch.zeros(shape, dtype=torch.int32) for _ in call.inputs]
        open_axes = [(0, 1) if is_padded else (1,)] * len(examples)
        exported = export(call, examples, open_axes, self._name, call.inputs)
        sizes = Sizes(exported, examples)
        self._check_lengths(sizes)

        outputs = recognize(lower(exported, self._weights))
        inputs = [
            Node("input", (), sizes.shapes[0], "i32", {"index": i}) for i in range(len(examples))
        ]
        named = dict(zip(call.inputs, inputs, strict=True))
        traces = (self._padded if is_padded else self._packed)(named, outputs, sizes)
        return {
            "layout": self._layout,
            "longest": min(self._limits, default=None),
            "positions": self._positions,
            "has_long_rope": self._has_long_rope,
            "output_shape": [n for n in outputs[0].shape[1:] if not is_open(n)],
            "aliases": self._aliases(),
            "traces": [trace.to_json() for trace in traces],
        }

    def _aliases(self) -> dict[str, str]:
        """The folder's tensors by the model's names for them, where those differ."""
        weights = {path.removeprefix("module."): node for path, node in self._weights.items()}
        tensors = {path: node["name"] for path, node in weights.items() if node.op == "weight"}
        head = self._model.get_output_embeddings()
        for path, module in self._model.named_modules():
            if module is head and f"{path}.weight" in tensors:
                tensors[HEAD] = tensors[f"{path}.weight"]
        return {path: name for path, name in tensors.items() if path != name or path == HEAD}

    def _choose_attention(self) -> None:
        if self._layout != "padded":
            probed = min([*self._limits, _traced_attention.LONGEST_PROBE])
            self._limits += [probed] * bool(self._limits)
            _traced_attention.install(self._model, probed)
        elif getattr(self._model.config.get_text_config(), "attn_logit_softcapping", None):
            self._model.set_attn_implementation("eager")  # The default one has no soft cap.

    def _check_lengths(self, sizes: Sizes) -> None:
        """The trace must hold for every length up to some limit, but those that can be padded."""
        is_padded = self._layout == "padded"
        *batch, length = sizes.shapes[0][not is_padded :]
        if not all(getattr(dim, "is_Symbol", False) for dim in (*batch, length)):
            raise unsupported(
                f"{self._name} has code that depends on the number of tokens, as a loop over them"
                " in a recurrent layer does"
            )
        _, least, most = sizes.axes[length]
        self._limits += [most] if most else []
        longest = min([*self._limits, _MOST_LENGTHS_CHECKED])
        for n in range(2, longest + 1):
            condition = sizes.broken(
                tuple(n if dim == length else _EXAMPLE_BATCH for dim in sizes.axes)
            )
            if condition is None and n >= least:
                continue
            if self._layout == "cached" and n in self._limits:  # A slice takes all of a table.
                self._limits.append(n - 1)
                return
            if not is_padded or n >= _EXAMPLE_LENGTH:
                why = f"{length} >= {least}" if condition is None else condition
                raise unsupported(f"{self._name} traces only for lengths where {why}")
            least = max(least, n + 1)
        if is_padded:
            sizes.restrict(length, least, min(self._limits, default=None))

    def _refuse(self, outputs: Sequence[Node], more: Sequence[tuple[Node, str]] = ()) -> None:
        refuse(self._name, [*refused(outputs), *more])
        missing = [node["name"] for node in ordered(outputs) if node.op == "missing"]
        if missing:
            names = ", ".join(missing[:_MOST_NAMED])
            names += f" and {len(missing) - _MOST_NAMED} more" * (len(missing) > _MOST_NAMED)
            raise invalid(f"{self._name} needs tensors that the folder lacks: {names}")

    def _emit(
        self, inputs: Mapping[str, Node], output: Node, emitter: Emitter, dtype: str | None
    ) -> Trace:
        for name, node in inputs.items():
            emitter.input(name, node, self._recipe.dtype if node.dtype == "f32" else None)
        emitter.output(output, dtype)
        return emitter.trace

    def _emitter(self, sizes: Sizes, rows: Dim) -> Emitter:
        names = dict(zip(sizes.shapes[0], ("batch", "length"), strict=True))
        axes = {dim: (names[dim], axis) for dim, axis in sizes.axes.items() if dim != rows}
        dtype, cache_dtype = self._recipe.dtype, self._recipe.cache_dtype
        return Emitter(axes, sizes.solved, rows, dtype=dtype, cache_dtype=cache_dtype)

    def _padded(
        self, inputs: Mapping[str, Node], outputs: Sequence[Node], sizes: Sizes
    ) -> list[Trace]:
        outputs = rewrite(rewrite(outputs, as_attention), pack_rope)
        (output,) = _with_inputs(outputs, [*inputs.values()])
        self._refuse([output])
        batch = sizes.shapes[0][0]
        rows = batch if _rows.can_be_tokens(batch, [*inputs.values()], [output]) else None
        return [self._emit(inputs, output, self._emitter(sizes, rows), "f32")]

    def _packed(
        self, inputs: Mapping[str, Node], outputs: Sequence[Node], sizes: Sizes
    ) -> list[Trace]:
        tokens, is_cached = sizes.shapes[0][1], self._layout == "cached"
        (output,) = rewrite(_rows.as_sequences(outputs, tokens, cached=is_cached), pack_rope)
        self._refuse([output], _across_tokens(output, tokens))
        if output.shape[:-1] != (1, tokens):
            raise unsupported(f"{self._name} does not give one row for each token")
        inputs = {name: Node("input", (), (tokens,), "i32") for name in inputs}
        (output,) = _with_inputs([output], [b.unsqueeze(x, 0) for x in inputs.values()])
        if not is_cached:
            return [self._emit(inputs, b.select(output, 0, 0), self._emitter(sizes, tokens), "f32")]

        last = _before_head(output)
        hidden = Node("input", (), (tokens, last.shape[-1]), "f32")
        (logits,) = rewrite([output], given={last: b.reshape(hidden, last.shape)})
        return [
            self._emit(inputs, b.reshape(last, hidden.shape), self._emitter(sizes, tokens), None),
            self._emit(
                {"hidden": hidden}, b.select(logits, 0, 0), self._emitter(sizes, tokens), "f32"
            ),
        ]


def _with_inputs(outputs: Sequence[Node], inputs: Sequence[Node]) -> list[Node]:
    """The graph on these inputs. They were made I64 for PyTorch, but a table takes them as I32."""

    def narrow_indices(node: Node) -> Node | None:
        if node.op == "index_select" and node.args[1].op == "cast":
            (source,) = node.args[1].args
            if source.dtype == "i32":
                return b.index_select(node.args[0], node["axis"], source)
        return None

    given = {node: inputs[node["index"]] for node in ordered(outputs) if node.op == "input"}
    return rewrite(outputs, narrow_indices, given)


def _across_tokens(output: Node, tokens: Dim) -> list[tuple[Node, str]]:
    """The first ops that mix tokens, without those that only go on from there."""
    mixing = {node for node in _rows.across([output], tokens) if node.op != "refused"}
    reasons = []
    for node in ordered([output]):
        if node not in mixing or (
            node.op != "attention"
            and any(len(_rows.row_axes(x, tokens)) > 1 for x in node.operands)
        ):
            continue
        if node.op == "attention":
            why = (
                "it is not causal" if node.args[3] is None else "it has a mask or a bias of its own"
            )
        else:
            why = "it works across tokens, which only attention through AttentionInterface may"
        if node.op != "mask" or len(mixing) == 1:
            reasons.append((node, why))
    return reasons or [(node, "it works across tokens") for node in mixing]


def _before_head(logits: Node) -> Node:
    """What the last product, or its norm, is computed from, if the rest needs nothing else."""
    nodes = ordered([logits])
    product = next((x for x in reversed(nodes) if x.op in ("linear", "matmul") and x.varies), None)
    if product is None:
        return logits
    last: Node = product.args[0]
    last = last.args[0] if last.op == "normalize" else last
    rest = [x for x in ordered([logits], stop=lambda x: x is last) if x is not last]
    is_alone = not any(
        x.op in ("input", "positions", "packed_rope", "packed_attention") for x in rest
    )
    return last if is_alone and last.shape[:-1] == logits.shape[:-1] else logits


def _trained_lengths(config: Any) -> list[int]:
    lengths = (getattr(config, name, None) for name in _LENGTH_SETTINGS)
    return [n for n in lengths if isinstance(n, int) and n > 0][:1]


def _positions(model: Any) -> int | None:
    """RoBERTa and its kin have fewer than their configs say: they count from their padding's id."""
    for module in model.modules():
        table = getattr(module, "position_embeddings", None)
        if None not in (getattr(each, "padding_idx", None) for each in (module, table)):
            return int(table.weight.shape[0] - module.padding_idx - 1)  # type: ignore[union-attr]
    count = getattr(model.config, "max_position_embeddings", None)
    return count if isinstance(count, int) and count > 0 else None


def _freeze_rope(model: Any, *, long: bool) -> Iterator[int]:
    """Keeps each RoPE from changing with a text's length. Yields where LongRoPE would have.

    A dynamic one changes only past the trained length.
    """
    for module in model.modules():
        kinds = getattr(module, "rope_type", None)
        for layer, kind in (kinds if isinstance(kinds, dict) else {None: kinds}).copy().items():
            if kind == "longrope":
                settings = module.config.rope_parameters
                switch = (settings[layer] if layer else settings)[
                    "original_max_position_embeddings"
                ]
                if long:
                    module(torch.zeros(1), torch.tensor([[switch]]), *filter(None, [layer]))
                else:
                    yield switch
            if isinstance(kind, str) and ("dynamic" in kind or kind == "longrope"):
                module.rope_type = {**module.rope_type, layer: "default"} if layer else "default"
