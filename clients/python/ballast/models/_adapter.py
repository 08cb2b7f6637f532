"""Fits an adapter to a model, whichever format each is in, and keeps it on the server."""

from __future__ import annotations

import math
import numbers
import re
import uuid
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ballast import _tensors
from ballast._errors import Error, invalid
from ballast.models._architecture import FAMILIES
from ballast.models._decoder import Decoder
from ballast.models._edits import HEAD, Edits, Update
from ballast.models._file import ModelFile, Place, unsupported
from ballast.models._lora import Factors, Lora

_Result = TypeVar("_Result")

# How deep a model is wrapped differs from one saving of it to another.
_ROOTS = re.compile(r"^((base_model|model|language_model|transformer)\.)+")
_NOT_FOR_TEXT = re.compile(r"(^|\.)(vision_tower|multi_modal_projector)\.")
_HEADS = (HEAD, "output.weight", "embed_out.weight")
# Each module's name in a folder and in a GGUF file.
_SPELLINGS = [
    ("embed_tokens", "token_embd"),
    ("lm_head", "output"),
    *((f"layers.N.self_attn.{x}_proj", f"blk.N.attn_{x}") for x in ("q", "k", "v", "qkv")),
    ("layers.N.self_attn.o_proj", "blk.N.attn_output"),
    ("layers.N.mlp.gate_up_proj", "blk.N.ffn_up"),
    *(
        (f"layers.N.mlp.{owner}{x}_proj", f"blk.N.ffn_{x}{mark}")
        for x in ("gate", "up", "down")
        for owner, mark in (("", ""), ("shared_expert.", "_shexp"), ("shared_experts.", "_shexp"))
    ),
]


class Adapter:
    """Its weights are private, have names that nothing else has, and go when it does.

    Attributes:
        edits: What it does to the model.
    """

    def __init__(
        self, lora: Lora, file: ModelFile, decoder: Decoder, scale: float, dtype: str | None
    ) -> None:
        if not isinstance(scale, float | numbers.Real) or not math.isfinite(scale):
            raise invalid(f"scale is {scale!r}, not a finite number")
        self._name = lora.name
        self._dtype = dtype
        self._prefix = f"adapters/{uuid.uuid4().hex}/"
        self._arrays: dict[str, NDArray[Any]] = {}
        self._origins: dict[str, str] = {}
        self._sent: dict[Place, frozenset[str]] = {}
        base = _Base(lora, file, decoder)
        updates, replacements = {}, {}
        for name, factors in lora.factors.items():
            if not _NOT_FOR_TEXT.search(name):
                updates[base.key(name)] = (self._update(base, name, factors, float(scale)),)
        for name, tensor in lora.replacements.items():
            if not _NOT_FOR_TEXT.search(name):
                base.check_shape(name, tensor.shape)
                replacements[base.key(name)] = self._add(name, "", base.reordered(name, tensor))
        self.edits = Edits(updates=updates, replacements=replacements)

    def check_used(self, weights: Collection[str]) -> None:
        """`weights` are those of the edited model."""
        for weight, origin in self._origins.items():
            if weight not in weights:
                why = "which an adapter cannot change: it is not a Linear of its own"
                raise unsupported(f"{self._name} has {origin}, {why}")

    def upload(self, shares: Sequence[tuple[Place, Collection[str]]]) -> None:
        """Sends each place those of its weights that it needs, and has not been sent."""
        for place, weights in shares:
            sent = self._sent.get(place, frozenset())
            self._send(place, (self._arrays.keys() & weights) - sent)
            self._sent[place] = sent | (self._arrays.keys() & weights)

    def retrying(self, call: Callable[[], _Result]) -> _Result:
        """`call()`, once more after uploading again if the server has lost the weights."""
        try:
            return call()
        except Error as error:
            if error.reason != "weight_not_found" or error.subject not in self._arrays:
                raise
        for place, weights in list(self._sent.items()):
            self._send(place, weights)
        return call()

    def _send(self, place: Place, weights: Collection[str]) -> None:
        client, device = place
        for connection in client._replicas.on_all(lambda each: each) if weights else ():
            connection.prefixes.add(self._prefix)
            weakref.finalize(self, connection.let_go, self._prefix)
            connection.delete_unwanted()  # They may hold the room that this one needs.
        for name in weights:
            client.upload(name, self._arrays[name], device=device, private=True)

    def _update(self, base: _Base, name: str, factors: Factors, scale: float) -> Update:
        a, b, own_scale, is_for_table, bias = factors
        base.check_shape(name, (len(b), a.shape[1]), (a.shape[1], len(b)))
        if a.dtype != b.dtype or self._dtype:
            dtype = _tensors.NUMPY_DTYPES[self._dtype or "f32"]
            a, b = a.astype(dtype), b.astype(dtype)
        return Update(
            self._add(name, ".a", a.T if is_for_table else a),
            self._add(name, ".b", base.reordered(name, b)),
            own_scale * scale,
            None if bias is None else self._add(name, ".bias", base.reordered(name, bias)),
        )

    def _add(self, name: str, suffix: str, array: NDArray[Any]) -> str:
        weight = self._prefix + name + suffix
        self._arrays[weight], self._origins[weight] = array, name
        return weight


class _Base:
    """Finds the model's tensor for each name of the adapter."""

    def __init__(self, lora: Lora, file: ModelFile, decoder: Decoder) -> None:
        self._lora = lora
        self._file = file
        own = file.metadata.get("general.architecture")
        self._crosses_formats = (own is None) != (lora.architecture is None)
        if lora.architecture not in (None, own) and (own or lora.architecture not in FAMILIES):
            raise invalid(f"{lora.name} is for {lora.architecture}, which {file.path} is not")
        self._interleaves = self._crosses_formats and "llama" in (own, lora.architecture)
        tensors: Mapping[str, str] = {**{name: name for name in file.shapes}, **decoder.aliases}
        self._tensors = {_ROOTS.sub("", name): tensor for name, tensor in tensors.items()}

    def key(self, name: str) -> str:
        """For `Edits`."""
        own = self._own_name(name)
        return HEAD if own == HEAD else self._tensors[own]

    def check_shape(self, name: str, *shapes: tuple[int, ...]) -> None:
        own = self._shape(name)
        if own not in shapes:
            found = f"{self._lora.name} is for a model whose {name} is {list(shapes[0])}"
            raise invalid(f"{found}, and that of {self._file.path} is {list(own)}")

    def reordered(self, name: str, rows: NDArray[Any]) -> NDArray[Any]:
        """In a GGUF Llama, the two halves of each head of q and k are interleaved."""
        module = self._interleaves and re.search(r"(attn_|self_attn\.)[qk](?=[._])", name)
        if not module:
            return rows
        queries = self._shape(name.replace(module[0], f"{module[1]}q"))[0]
        if self._lora.architecture is None:
            halves = (2, queries // self._file.metadata["llama.attention.head_count"] // 2)
        else:
            halves = (queries // self._file.document("config.json")["num_attention_heads"] // 2, 2)
        order = np.arange(len(rows)).reshape(-1, *halves).swapaxes(1, 2).reshape(-1)
        return rows[order]

    def _shape(self, name: str) -> tuple[int, ...]:
        return self._file.shapes[self._tensors[self._own_name(name)]]

    def _own_name(self, name: str) -> str:
        bare = _ROOTS.sub("", name)
        for own in _respelled(bare) if self._crosses_formats else [bare]:
            if (own := HEAD if own in _HEADS else own) in self._tensors:
                return own
        raise unsupported(f"{self._lora.name} has {name}, which fits nothing in {self._file.path}")


def _respelled(name: str) -> list[str]:
    """What a tensor may be called in the other format."""
    module, _, kind = name.rpartition(".")
    layer = re.search(r"\d+", module)
    pattern = re.sub(r"\d+", "N", module, count=1)
    others = [b if a == pattern else a for a, b in _SPELLINGS if pattern in (a, b)]
    return [f"{other.replace('N', layer[0] if layer else '')}.{kind}" for other in others]
