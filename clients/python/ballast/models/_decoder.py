"""What `CausalLM` needs of an architecture, whether it is built in or traced."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Protocol

from ballast._program import Program, Value
from ballast.models._edits import Edits


class Decoder(Protocol):
    """Adds a model's ops to any number of programs, which name the same KV caches."""

    @property
    def vocabulary_size(self) -> int: ...

    @property
    def trained_length(self) -> int | None:
        """The most tokens of a text, if the model's files say."""

    @property
    def layer_count(self) -> int:
        """How many layers can have hooks: all, or none."""

    @property
    def aliases(self) -> Mapping[str, str]:
        """Other names that an adapter may have for the file's tensors, such as `HEAD`."""

    def edited(self, edits: Edits) -> Decoder:
        """The same, with these after its own."""

    def hidden(self, p: Program, tokens: Value) -> Value:
        """From I32 [tokens] to [tokens, width], at the run's positions and through the caches."""

    def logits(self, p: Program, hidden: Value) -> Value:
        """From [tokens, width] or [sequences, width] to F32 scores, each row on its own."""
