"""Finds stop strings in a stream of tokens."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection

from ballast.models._tokenizer import Tokenizer


class StopStrings:
    """Holds back the tokens that may begin one. A stop string may spell out control tokens.

    Attributes:
        found: The string that came, if one has.
        remainder: The text before it, within the token in which it begins.
    """

    def __init__(self, strings: Collection[str], tokenizer: Tokenizer) -> None:
        self._strings = [string.encode() for string in strings]
        self._tokenizer = tokenizer
        self._held: deque[tuple[int, int]] = deque()  # Each token, and the size of its text.
        self._text = b""  # Theirs.
        self.found: str | None = None
        self.remainder = b""

    def add(self, token: int) -> list[int]:
        """The tokens that are now known to lie wholly before any stop string."""
        spelling = self._tokenizer._spelling(token)
        self._held.append((token, len(spelling)))
        self._text += spelling
        matches = [(self._text.find(string), string) for string in self._strings]
        matches = [match for match in matches if match[0] >= 0]
        clear = min(matches)[0] if matches else self._clear_length()
        released = []
        while self._held and self._held[0][1] <= clear:
            first, size = self._held.popleft()
            released.append(first)
            self._text, clear = self._text[size:], clear - size
        if matches:
            self.found = min(matches)[1].decode()
            self.remainder = self._tokenizer._bytes(self._held[0][0])[:clear]
            self._held.clear()
        return released

    def rest(self) -> list[int]:
        """The tokens still held, for when the text has ended in another way."""
        return [token for token, _ in self._held]

    def _clear_length(self) -> int:
        text = self._text
        starts = range(len(text) + 1)
        return next(i for i in starts if any(s.startswith(text[i:]) for s in self._strings))
