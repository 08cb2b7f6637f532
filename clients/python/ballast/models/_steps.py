"""Runs a decoder's steps in workspaces, and refills a KV cache that was lost or is out of date.

A workspace remembers the tokens that were fed to it here. While its cache holds fewer, the rest
are owed, and the next step reads them first. While its cache holds more, a caller has run steps of
their own, and it cannot be refilled.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ballast._errors import WorkspaceLostError, invalid
from ballast._program import TOKENS, Program
from ballast._workspace import Workspace
from ballast.models._decoder import Decoder
from ballast.models._file import ModelFile
from ballast.models._placement import Placement

Outputs: TypeAlias = dict[str, Any]


class Head(NamedTuple):
    """What a step returns."""

    kind: str
    k: int = 0


GREEDY, LAST_LOGITS, ALL_LOGITS = Head("greedy"), Head("last_logits"), Head("all_logits")
_CHAINED = Head("chained")

_LOGITS_CHUNK_BYTES = 64 << 20


def build(decoder: Decoder, head: Head) -> Program:
    p = Program()
    if decoder.trained_length is not None:
        p.limit_length(decoder.trained_length)
    hidden = decoder.hidden(p, p.input("tokens", "i32", (TOKENS,)))
    logits = decoder.logits(p, hidden if head == ALL_LOGITS else p.pool("last", hidden))
    if head in (LAST_LOGITS, ALL_LOGITS):
        p.output(logits=logits)
    elif head.k:
        best, candidates = p.top_k(logits, head.k)
        p.output(logits=best, candidates=candidates)
    else:
        p.output(next=(token := p.argmax(logits)))
        if head == _CHAINED:
            p.output(copy=token.astype("i32"))  # An output is either returned or kept.
    return p


def text_length(context: Workspace) -> int:
    return max(context.length, len(context._tokens))


class Steps:
    """`decoders` has one for each band of a text's lengths, shortest first."""

    def __init__(
        self,
        file: ModelFile,
        decoders: Sequence[Decoder],
        placement: Placement,
        chunk_tokens: int,
    ) -> None:
        self._file = file
        self._decoders = decoders
        self._placement = placement
        self._chunk_tokens = chunk_tokens
        self._programs: dict[tuple[int, Head], Program] = {}
        self._filled_by: weakref.WeakKeyDictionary[Workspace, int] = weakref.WeakKeyDictionary()
        self.vocabulary_size = decoders[0].vocabulary_size
        self.trained_length = decoders[-1].trained_length

    def program(self, head: Head, band: int = 0) -> Program:
        if (band, head) not in self._programs:
            self._programs[band, head] = self._placement.bind(build(self._decoders[band], head))
        return self._programs[band, head]

    def workspace(self) -> Workspace:
        program = self.program(GREEDY)
        return self._file.retrying(lambda: self._placement.workspace(program))

    def band_for(self, length: int) -> int:
        """The index of the decoder for a text of `length` tokens."""
        for band, decoder in enumerate(self._decoders):
            if decoder.trained_length is None or length <= decoder.trained_length:
                return band
        limit = f"the {self.trained_length} that {self._file.path} was trained for"
        raise invalid(f"a text of {length} tokens is longer than {limit}")

    def feed(
        self,
        context: Workspace,
        head: Head,
        tokens: Sequence[int],
        keep: Mapping[str, str] | None = None,
    ) -> list[Outputs]:
        """Appends `tokens` to the context. Returns the outputs of each chunk."""
        start = text_length(context)
        band = self.band_for(start + len(tokens))

        def attempt() -> list[Outputs]:
            self._catch_up(context, band)
            return list(self._read(context, band, head, tokens, keep))

        try:
            return attempt()
        except WorkspaceLostError:
            if len(context._tokens) < start:
                raise
        self._reopen(context, start)
        return attempt()

    def rewind(self, context: Workspace, length: int) -> None:
        """Shortens the context's text."""
        try:
            if length <= context.length:
                context.truncate(length)
            del context._tokens[length:]
        except WorkspaceLostError:
            if len(context._tokens) < length:
                raise
            self._reopen(context, length)

    def greedy_ahead(
        self, context: Workspace, tokens: Sequence[int], count: int
    ) -> Generator[int, None, None]:
        """Greedy steps that each leave their token on the device, so the next need not wait."""
        keep = {"copy": "token"}
        while count > 0:
            first = self.feed(context, _CHAINED, tokens, keep)[-1]
            band = self.band_for(context.length)
            room = (self._decoders[band].trained_length or context.length + count) - context.length
            program, inputs = self.program(_CHAINED, band), {"tokens": first["copy"]}
            with closing(context._run_ahead(program, inputs, keep, min(count - 1, room))) as later:
                yield (token := int(first["next"][0]))
                count -= 1
                for outputs in later:
                    context._tokens.append(token)
                    yield (token := int(outputs["next"][0]))
                    count -= 1
            tokens = [token]

    def _reopen(self, context: Workspace, length: int) -> None:
        text = context._tokens[:length]
        self._file.retrying(context._reopen)
        context._tokens[:] = text

    def _catch_up(self, context: Workspace, band: int) -> None:
        """Makes the cache hold the context's whole text, as the decoder of `band` reads it."""
        if context.length and self._filled_by.get(context, 0) != band:
            if len(context._tokens) < context.length:
                raise invalid("the text must be read again at this length, but it is not known")
            text = list(context._tokens)
            context.truncate(0)
            context._tokens[:] = text
        self._filled_by[context] = band
        if len(context._tokens) > context.length:
            list(self._read(context, band, GREEDY, context._tokens[context.length :]))

    def _read(
        self,
        context: Workspace,
        band: int,
        head: Head,
        tokens: Sequence[int],
        keep: Mapping[str, str] | None = None,
    ) -> Iterator[Outputs]:
        program, size = self.program(head, band), self._chunk_tokens
        if head == ALL_LOGITS:
            size = min(size, max(_LOGITS_CHUNK_BYTES // (4 * self.vocabulary_size), 1))
        for start in range(0, len(tokens), size):
            chunk, position = tokens[start : start + size], context.length
            inputs = {"tokens": np.array(chunk, np.int32)}
            outputs = self._file.retrying(
                functools.partial(context.run, program, inputs, keep=keep)
            )
            if len(context._tokens) == position:
                context._tokens += chunk
            yield outputs
