"""Keeps the control tokens that a message spells out from becoming control tokens.

Before a template is rendered, each one in a message is disguised. Those still seen afterwards are
the template's own. They are renamed, the disguises are taken off, and the whole text is encoded at
once by a copy of the tokenizer that knows control tokens only by their new names. So the text
around a message is cut into tokens just as it would be otherwise.
"""

from __future__ import annotations

import functools
import re
import secrets
from collections.abc import Mapping
from typing import Any

from ballast.models._tokenizer import encode_with
from ballast.models._vocabulary import import_tokenizers, looks_like_control


class PlainText:
    def __init__(self, encoder: Any) -> None:
        self._encoder = encoder
        self._controls = {
            token.content: token
            for token in encoder.get_added_tokens_decoder().values()
            if token.special or looks_like_control(token.content)
        }
        longest_first = sorted(self._controls, key=len, reverse=True)
        self._control = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._control_start = re.compile(f"(?s)(?={self._control.pattern}).")
        self._beginnings = {name[:end] for name in self._controls for end in range(1, len(name))}
        self._longest = max(map(len, self._controls), default=0)
        # Digits, because no filter of a template alters them.
        self._secret = f"{secrets.randbits(96):029}"
        self._disguise = re.compile(rf"{self._secret}(\d{{7}})")

    def disguise(self, value: Any) -> Any:
        """`value`, with every string in it made safe to render."""
        if isinstance(value, str):
            return self._control_start.sub(lambda m: self._hide(m[0]), self._hide_beginning(value))
        if isinstance(value, Mapping):
            return {self.disguise(key): self.disguise(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.disguise(item) for item in value]
        return value

    def reveal(self, text: str) -> str:
        return self._disguise.sub(lambda match: chr(int(match[1])), text)

    def encode(self, rendered: str) -> list[int]:
        if self._secret not in rendered:
            return encode_with(self._encoder, rendered)
        encoder, real_ids = self._renaming
        renamed = self._control.sub(lambda match: self._new_name(match[0]), rendered)
        return [real_ids.get(i, i) for i in encode_with(encoder, self.reveal(renamed))]

    def _hide(self, character: str) -> str:
        return f"{self._secret}{ord(character):07}"

    def _hide_beginning(self, text: str) -> str:
        """A control token that a string begins may be finished by whatever is put after it."""
        end = len(text.rstrip())
        for start in reversed(range(max(end - self._longest, 0), end)):
            if text[start:end] in self._beginnings:
                return text[:start] + self._hide(text[start]) + text[start + 1 :]
        return text

    def _new_name(self, control: str) -> str:
        return f"<{self._encoder.token_to_id(control)}:{self._secret}>"

    @functools.cached_property
    def _renaming(self) -> tuple[Any, dict[int, int]]:
        """The copy of the tokenizer, and the real id of each of its renamed tokens."""
        library = import_tokenizers()
        copy = library.Tokenizer.from_str(self._encoder.to_str())
        copy.add_special_tokens([name for name, t in self._controls.items() if not t.special])
        copy.encode_special_tokens = True
        flags = ("lstrip", "rstrip", "single_word", "normalized")
        copy.add_tokens(
            [
                library.AddedToken(self._new_name(name), **{f: getattr(token, f) for f in flags})
                for name, token in self._controls.items()
            ]
        )
        real = self._encoder.token_to_id
        return copy, {copy.token_to_id(self._new_name(name)): real(name) for name in self._controls}
