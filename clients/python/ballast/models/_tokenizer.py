"""Text to token ids and back, by a model's own vocabulary."""

from __future__ import annotations

import codecs
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ballast._errors import invalid
from ballast.models._gguf_vocabulary import GgufVocabulary
from ballast.models._vocabulary import Codec


class Tokenizer:
    """Get one from `CausalLM.tokenizer`, or make one from a GGUF file's metadata.

    Args:
        tokenizer_style: How a byte-level vocabulary cuts text into words, if the file does not say.
    """

    def __init__(
        self, metadata: Mapping[str, Any] | Codec, *, tokenizer_style: str | None = None
    ) -> None:
        if not isinstance(metadata, Codec):
            metadata = GgufVocabulary(metadata, "the file", tokenizer_style).codec()
        self._codec = metadata
        added = metadata.encoder.get_added_tokens_decoder()
        self._controls = frozenset(index for index, token in added.items() if token.special)

    def encode(self, text: str, *, start: bool = True) -> list[int]:
        """Control tokens, such as <|im_start|>, may be spelled out in `text`.

        With `start`, it is a whole text, and gets the tokens that the vocabulary puts around one.
        Most often that is a start-of-text token.
        """
        ids = encode_with(self._codec.encoder, text)
        if not start:
            return ids
        before = self._codec.before
        return ([] if ids[: len(before)] == before else before) + ids + self._codec.after

    def decode(self, tokens: Iterable[int]) -> str:
        """The text, without control tokens. SentencePiece begins a text with a space."""
        return "".join(self.stream(tokens))

    def stream(self, tokens: Iterable[int]) -> Iterator[str]:
        """As `decode`, piece by piece. A character that spans tokens comes when it is whole."""
        return codecs.iterdecode(map(self._bytes, tokens), "utf-8", "replace")

    def _bytes(self, token: int) -> bytes:
        return b"" if token in self._controls else self._spelling(token)

    def _spelling(self, token: int) -> bytes:
        """As `_bytes`, but a control token is spelled out."""
        if not 0 <= token < self._codec.size:
            raise invalid(f"token {token} is outside a vocabulary of {self._codec.size}")
        return self._codec.spell(int(token))


def encode_with(encoder: Any, text: str) -> list[int]:
    if not isinstance(text, str):
        raise invalid(f"a text is a str, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise invalid(f"the text is not valid Unicode, at character {error.start}") from None
    ids: list[int] = encoder.encode(text, add_special_tokens=False).ids
    return ids
