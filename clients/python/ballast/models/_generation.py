"""One text as it is written, and why it ended."""

from __future__ import annotations

import codecs
import itertools
from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import closing, nullcontext
from dataclasses import dataclass, field
from typing import Literal, TypeAlias, TypeVar

from ballast._workspace import Workspace
from ballast.models._sampling import Sampler
from ballast.models._steps import GREEDY, Steps, text_length
from ballast.models._stopping import StopStrings
from ballast.models._tokenizer import Tokenizer

_T = TypeVar("_T")

Reason: TypeAlias = Literal["end_token", "stop_string", "max_tokens", "trained_length"]


@dataclass
class Writer:
    """Writes one text. `Generation` describes the last four fields."""

    steps: Steps
    sampler: Sampler
    prompt: list[int]
    max_tokens: int
    end_tokens: Collection[int]
    stop_strings: StopStrings | None
    workspace: Workspace | None
    written: list[int] = field(default_factory=list)
    unread: list[int] = field(default_factory=list)
    reason: Reason | None = None
    stop: int | str | None = None

    def tokens(self) -> Generator[int, None, None]:
        own = self.workspace
        with self.steps.workspace() if own is None else nullcontext(own) as context:
            start = text_length(context)
            count = self.max_tokens
            if self.steps.trained_length is not None:
                count = min(count, self.steps.trained_length - start - len(self.prompt))
            if own is None and self.sampler.head == GREEDY:
                chosen = self.steps.greedy_ahead(context, self.prompt, count)
            else:
                chosen = self._choose(context, start, count)
            with closing(chosen):
                for token in self._until_stopped(chosen):
                    self.written.append(token)
                    self._settle(start)
                    yield token
            self._settle(start)
        self.reason = self.reason or (
            "max_tokens" if count == self.max_tokens else "trained_length"
        )

    def pieces(self, tokenizer: Tokenizer) -> Generator[str, None, None]:
        """A reply's text, without the space that some vocabularies put before a text."""
        with closing(self.tokens()) as tokens:
            pieces = self.spell(tokens, tokenizer)
            first = next(pieces, "").removeprefix(" " if tokenizer._codec.adds_space else "")
            yield from filter(None, itertools.chain([first], pieces))

    def spell(self, tokens: Iterator[int], tokenizer: Tokenizer) -> Iterator[str]:
        def spellings() -> Iterator[bytes]:
            yield from map(tokenizer._bytes, tokens)
            yield self.stop_strings.remainder if self.stop_strings else b""

        return codecs.iterdecode(spellings(), "utf-8", "replace")

    def _choose(self, context: Workspace, start: int, count: int) -> Generator[int, None, None]:
        text = list(self.prompt)
        for _ in range(count):
            unread = text[text_length(context) - start :]
            outputs = self.steps.feed(context, self.sampler.head, unread)[-1]
            text.append(self.sampler.choose(outputs, context._tokens))
            yield text[-1]

    def _until_stopped(self, chosen: Iterator[int]) -> Iterator[int]:
        strings = self.stop_strings
        for token in chosen:
            if token in self.end_tokens:
                self.reason, self.stop = "end_token", token
                break
            yield from strings.add(token) if strings else [token]
            if strings and strings.found:
                self.reason, self.stop = "stop_string", strings.found
                break
        yield from strings.rest() if strings else []

    def _settle(self, start: int) -> None:
        """Leaves the caller's workspace holding nothing that the caller has not been given."""
        if self.workspace is None:
            return
        given = start + len(self.prompt) + len(self.written)
        if text_length(self.workspace) > given:
            self.steps.rewind(self.workspace, given)
        read = text_length(self.workspace) - start
        self.unread = self.prompt[read:] + self.written[max(read - len(self.prompt), 0) :]


class Generation(Iterator[_T]):
    """An iterator over a text as it is written. Dropping or closing it stops the work."""

    def __init__(
        self, writer: Writer, items: Generator[_T, None, None], text: Callable[[], str]
    ) -> None:
        self._writer = writer
        self._items = items
        self._text = text

    def __next__(self) -> _T:
        return next(self._items)

    def close(self) -> None:
        self._items.close()

    @property
    def reason(self) -> Reason | None:
        """Why it ended, once it has. "trained_length" means that the text can grow no longer."""
        return self._writer.reason

    @property
    def stop(self) -> int | str | None:
        """The end token or the stop string at which it ended."""
        return self._writer.stop

    @property
    def tokens(self) -> list[int]:
        """Those written so far, without an end token or any part of a stop string."""
        return list(self._writer.written)

    @property
    def text(self) -> str:
        """What is written so far, right up to a stop string even if that begins within a token."""
        return self._text()

    @property
    def unread(self) -> list[int]:
        """The last tokens, which its workspace does not hold yet. The next prompt begins so."""
        return list(self._writer.unread)
