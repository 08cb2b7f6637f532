"""What both file formats say about text: `Vocabulary`, and the `Codec` that it builds."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from ballast.models._decoding import Decoding

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # How SentencePiece writes one.

# Many files name only one of their end tokens, so the others are known by their spelling.
_END_SPELLINGS = frozenset(
    [
        *("</s>", "<eos>", "[EOS]", "<|endoftext|>", "<|end_of_text|>"),
        "<\uff5cend\u2581of\u2581sentence\uff5c>",
        # The end of a turn.
        *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<EOT>", "_<EOT>", "[EOT]", "[e~[", "<turn|>"),
        *("<|im_end|>", "<|ifm|im_end|>", "<|end|>", "<end_of_turn>", "<end_of_utterance>"),
        *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|tool_response>"),
    ]
)
_LOOKS_LIKE_CONTROL = re.compile(r"<\|.+\|>|<\uff5c.+\uff5c>|<(start|end)_of_\w+>")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


@dataclass(frozen=True)
class Codec:
    encoder: Any
    """A `tokenizers.Tokenizer`, whose special tokens are the control tokens."""
    spell: Callable[[int], bytes]
    """A token's text. That of a control token is its name."""
    size: int
    before: list[int]
    """The tokens that go before a text."""
    after: list[int]
    adds_space: bool
    """Whether a text's first token has a space that the text has not."""


class Vocabulary(Protocol):
    """Only `codec` needs the `text` extra."""

    def decoding(self) -> Decoding: ...

    def codec(self) -> Codec: ...

    def chat_templates(self) -> Mapping[str, str]:
        """By name. Most models have one, "default"."""

    def named_tokens(self) -> Mapping[str, Any]:
        """What a template may refer to, such as "bos_token"."""


def import_tokenizers() -> Any:
    try:
        import tokenizers
    except ImportError as error:
        raise ImportError("text needs tokenizers: pip install 'ballast-client[text]'") from error
    return tokenizers


def end_spellings(tokens: Collection[str]) -> set[str]:
    """Those of a vocabulary's tokens that end a text."""
    found = set(_END_SPELLINGS.intersection(tokens))
    if found & {"<|call|>", "<|calls|>"} and found & {"<|return|>", "<|flush|>"}:
        found.discard("<|end|>")  # There it ends one of a turn's several messages.
    if "<|tool_response>" in found:
        found.discard("</s>")  # There it is HTML.
    return found


def looks_like_control(token: str) -> bool:
    """Some files do not mark the tokens that frame a turn."""
    return _LOOKS_LIKE_CONTROL.fullmatch(token) is not None


def _byte_of_character() -> dict[str, int]:
    """Byte-level BPE writes a visible Latin-1 byte as itself, and the others from U+0100 up."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and chr(byte) != " "]
    hidden = sorted(set(range(256)) - set(visible))
    return {chr(b): b for b in visible} | {chr(256 + i): b for i, b in enumerate(hidden)}


_BYTE_OF_CHARACTER = _byte_of_character()


def byte_level_text(token: str) -> bytes:
    if _BYTE_OF_CHARACTER.keys() >= set(token):
        return bytes(_BYTE_OF_CHARACTER[character] for character in token)
    return token.encode()


def sentence_piece_text(token: str) -> bytes:
    byte = _BYTE_TOKEN.fullmatch(token)
    return bytes.fromhex(byte[1]) if byte else token.replace(SPACE, " ").encode()
