"""Text to token ids and back, by the vocabulary in a GGUF file's metadata."""

from __future__ import annotations

import codecs
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ballast._errors import invalid
from ballast.models._file import unsupported

# The values of tokenizer.ggml.token_type.
_NORMAL, _CONTROL, _USER_DEFINED, _BYTE = 1, 3, 4, 6
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # How SentencePiece writes one.


def _words(most_digits: int) -> str:
    """How Llama 3 and Qwen cut text before merging. They differ only in numbers."""
    return (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
        rf"|\p{{N}}{{1,{most_digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


_LLAMA_3 = ("llama-bpe", "llama3", "llama-v3")
_QWEN = ("qwen2", "deepseek-r1-qwen")


def import_tokenizers() -> Any:
    try:
        import tokenizers
    except ImportError as error:
        raise ImportError("text needs tokenizers: pip install 'ballast-client[text]'") from error
    return tokenizers


def _byte_of_character() -> dict[str, int]:
    """Byte-level BPE writes a visible Latin-1 byte as itself, and the others from U+0100 up."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and chr(byte) != " "]
    hidden = sorted(set(range(256)) - set(visible))
    return {chr(b): b for b in visible} | {chr(256 + i): b for i, b in enumerate(hidden)}


_BYTE_OF_CHARACTER = _byte_of_character()


def _byte_level(vocabulary: dict[str, int], merges: Sequence[str], style: str) -> Any:
    library = import_tokenizers()
    cutters = library.pre_tokenizers
    pairs = [tuple(merge.split(" ", 1)) for merge in merges]
    model = library.models.BPE(vocabulary, pairs, ignore_merges=style in _LLAMA_3)
    tokenizer = library.Tokenizer(model)
    if style in _LLAMA_3 + _QWEN:
        words = library.Regex(_words(3 if style in _LLAMA_3 else 1))
        steps = [cutters.Split(words, "isolated"), cutters.ByteLevel(False, use_regex=False)]
    elif style == "smollm":
        steps = [cutters.Digits(individual_digits=True), cutters.ByteLevel(False)]
    elif style in ("gpt-2", "default"):
        steps = [cutters.ByteLevel(False)]
    else:
        raise unsupported(f"the vocabulary's pre-tokenizer {style!r} is not known")
    tokenizer.pre_tokenizer = cutters.Sequence(steps)
    if style in _QWEN:
        tokenizer.normalizer = library.normalizers.NFC()
    return tokenizer


def _sentence_piece(vocabulary: dict[str, int], scores: Sequence[float], add_space: bool) -> Any:
    """SentencePiece lists no merges: any two tokens that spell a third merge, by its score."""
    library = import_tokenizers()
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(vocabulary, key=lambda token: -scores[vocabulary[token]])
        for cut in range(1, len(token))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]
    tokenizer = library.Tokenizer(library.models.BPE(vocabulary, merges, byte_fallback=True))
    prepend = [library.normalizers.Prepend(_SPACE)] if add_space else []
    replace = library.normalizers.Replace(" ", _SPACE)
    tokenizer.normalizer = library.normalizers.Sequence([*prepend, replace])
    return tokenizer


class Tokenizer:
    """A SentencePiece ("llama") or byte-level BPE ("gpt2") vocabulary."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        def setting(name: str, default: object = None) -> Any:
            return metadata.get(f"tokenizer.ggml.{name}", default)

        kind = setting("model")
        if kind not in ("llama", "gpt2") or not setting("tokens"):
            raise unsupported(f"the file's vocabulary is {kind!r}, not llama or gpt2 with tokens")
        self._is_byte_level = kind == "gpt2"
        self._tokens: list[str] = setting("tokens")
        self._types: list[int] = setting("token_type", [_NORMAL] * len(self._tokens))
        vocabulary = {token: index for index, token in enumerate(self._tokens)}
        style = setting("pre", "default")
        if self._is_byte_level:
            self._encoder = _byte_level(vocabulary, setting("merges", []), style)
        else:
            scores = setting("scores", [0] * len(self._tokens))
            self._encoder = _sentence_piece(vocabulary, scores, setting("add_space_prefix", True))
        whole = import_tokenizers().AddedToken
        self._encoder.add_tokens(
            [
                whole(token, normalized=False)
                for token, token_type in zip(self._tokens, self._types, strict=True)
                if token_type in (_CONTROL, _USER_DEFINED)
            ]
        )
        adds_start = setting("add_bos_token", not self._is_byte_level or style in _LLAMA_3)
        start = setting("bos_token_id", None if self._is_byte_level else 1)
        self._start: list[int] = [start] if adds_start and start is not None else []

    def encode(self, text: str, *, start: bool = True) -> list[int]:
        """Control tokens, such as <|im_start|>, may be spelled out in `text`.

        With `start`, the model's start-of-text token comes first, if it has one.
        """
        ids: list[int] = self._encoder.encode(text).ids
        return self._start + ids if start and ids[:1] != self._start else ids

    def decode(self, tokens: Iterable[int]) -> str:
        """The text, without control tokens. SentencePiece begins a text with a space."""
        return "".join(self.stream(tokens))

    def stream(self, tokens: Iterable[int]) -> Iterator[str]:
        """As `decode`, piece by piece. A character that spans tokens comes when it is whole."""
        return codecs.iterdecode(map(self._bytes, tokens), "utf-8", "replace")

    def _bytes(self, index: int) -> bytes:
        if not 0 <= index < len(self._tokens):
            raise invalid(f"token {index} is outside a vocabulary of {len(self._tokens)}")
        token, token_type = self._tokens[index], self._types[index]
        if token_type == _BYTE:
            return bytes([int(token[1:-1], 16)])  # Such as <0x0A>.
        if token_type == _USER_DEFINED and self._is_byte_level:
            return token.encode()
        if token_type not in (_NORMAL, _USER_DEFINED):
            return b""
        if self._is_byte_level and _BYTE_OF_CHARACTER.keys() >= set(token):
            return bytes(_BYTE_OF_CHARACTER[character] for character in token)
        return token.replace(_SPACE, " ").encode()
