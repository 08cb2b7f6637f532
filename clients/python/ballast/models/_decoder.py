"""What `CausalLM` needs of an architecture, whether it is built in or traced."""

from __future__ import annotations

from typing import Protocol

from ballast._program import Program, Value


class Decoder(Protocol):
    """Adds a model's ops to any number of programs, which name the same KV caches."""

    @property
    def vocabulary_size(self) -> int: ...

    @property
    def trained_length(self) -> int | None:
        """The most tokens of a text, if the model's files say."""

    def hidden(self, p: Program, tokens: Value) -> Value:
        """From I32 [tokens] to [tokens, width], at the run's positions and through the caches."""

    def logits(self, p: Program, hidden: Value) -> Value:
        """From [tokens, width] or [sequences, width] to F32 scores, each row on its own."""
