"""Runs a decoder's steps in workspaces, and refills a KV cache that was lost or is out of date.

A workspace remembers the tokens that were fed to it here. While its cache holds fewer, the rest
are owed, and the next step reads them first. While its cache holds more, a caller has run steps of
their own, and it cannot be refilled.
"""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, TypeAlias, TypeVar

import numpy as np

from ballast._compute import weights_of
from ballast._errors import WorkspaceLostError, invalid
from ballast._program import TOKENS, Program
from ballast._stepping import Loop, Step, run_steps
from ballast._workspace import Workspace
from ballast.models._adapter import Adapter
from ballast.models._decoder import Decoder
from ballast.models._edits import Edits
from ballast.models._file import ModelFile
from ballast.models._heads import ALL_LOGITS, GREEDY, NEXT, Head, is_of_head
from ballast.models._placement import Placement, Whole

_Result = TypeVar("_Result")

Outputs: TypeAlias = dict[str, Any]

_LOGITS_CHUNK_BYTES = 64 << 20
# A request must end within the client's timeout. But only a long one can take a long prefix that
# the server has already, and a split model sends each chunk's hidden states through the client.
_SHORT_CHUNK, _LONG_CHUNK = 512, 8192


def build(decoder: Decoder, head: Head) -> Program:
    p = Program()
    if decoder.trained_length is not None:
        p.limit_length(decoder.trained_length)
    hidden = decoder.hidden(p, p.input("tokens", "i32", (TOKENS,)))
    logits = decoder.logits(p, hidden if head.each_token else p.pool("last", hidden))
    head.add_to(p, logits, decoder.vocabulary_size)
    return p


def joined(steps: Sequence[Outputs]) -> Outputs:
    """Each output's rows, of one step after another."""
    names = steps[0] if steps else ()
    return {name: np.concatenate([np.atleast_1d(each[name]) for each in steps]) for name in names}


def text_length(context: Workspace) -> int:
    return max(context.length, len(context._tokens))


def shared_length(a: Sequence[int], b: Sequence[int]) -> int:
    size = min(len(a), len(b))
    differences = np.flatnonzero(np.not_equal(a[:size], b[:size]))
    return int(differences[0]) if differences.size else size


def hide(context: Workspace, count: int) -> object:
    """Shortens the context's text, and leaves its next call to tell the server."""
    length = text_length(context) - count
    del context._tokens[length:]
    return context._step_back(min(length, context.length))


def reveal(context: Workspace, hidden: object, token: int) -> bool:
    """Undoes `hide` for one token, unless the context has been used since."""
    if context._loop is not hidden:
        return False
    if len(context._tokens) == context.length:
        context._tokens.append(token)
    context._length += 1
    return True


class Steps:
    """`decoders` has one for each band of a text's lengths, shortest first."""

    def __init__(
        self,
        file: ModelFile,
        decoders: Sequence[Decoder],
        placement: Placement,
        chunk_tokens: int | None,
    ) -> None:
        self._file = file
        self._decoders = decoders
        self._placement = placement
        self._chunk_tokens = chunk_tokens
        self._programs: dict[tuple[int, Head], Program] = {}
        self._adapters: tuple[Adapter, ...] = ()
        self._variant: object = None
        self.vocabulary_size = decoders[0].vocabulary_size
        self.trained_length = decoders[-1].trained_length

    @property
    def decoder(self) -> Decoder:
        """For what they all have in common."""
        return self._decoders[0]

    def edited(self, edits: Edits, adapter: Adapter | None = None) -> Steps:
        """`adapter` has the weights of those edits. It is uploaded, and kept on the server."""
        steps = copy.copy(self)
        steps._decoders = [decoder.edited(edits) for decoder in self._decoders]
        steps._variant = object()
        program = build(steps.decoder, GREEDY)
        if adapter is not None:
            adapter.check_used(weights_of(program))
            steps._adapters += (adapter,)
        for each in steps._adapters:
            each.upload(self._placement.shares(program))
        steps._programs = {(0, GREEDY): steps._retrying(lambda: self._placement.bind(program))}
        return steps

    def program(self, head: Head, band: int = 0) -> Program:
        if (band, head) not in self._programs:
            bind = functools.partial(self._placement.bind, build(self._decoders[band], head))
            self._programs[band, head] = self._retrying(bind)
        return self._programs[band, head]

    def workspace(self) -> Workspace:
        program = self.program(GREEDY)
        context = self._retrying(lambda: self._placement.workspace(program))
        context._filler = self._variant, 0
        return context

    def fork(self, context: Workspace) -> Workspace:
        try:
            return context.fork()
        except WorkspaceLostError:
            if len(context._tokens) < context.length:
                raise
        self._reopen(context, text_length(context))
        return context.fork()

    def band_for(self, length: int) -> int:
        """The index of the decoder for a text of `length` tokens."""
        for band, decoder in enumerate(self._decoders):
            if decoder.trained_length is None or length <= decoder.trained_length:
                return band
        limit = f"the {self.trained_length} that {self._file.path} was trained for"
        raise invalid(f"a text of {length} tokens is longer than {limit}")

    def band_end(self, band: int) -> int | None:
        """The longest text that this decoder reads."""
        return self._decoders[band].trained_length

    def chunk_tokens(self, context: Workspace) -> int:
        """The most tokens of a prompt in one request."""
        is_quick = context.device.startswith("cuda") and isinstance(self._placement, Whole)
        return self._chunk_tokens or (_LONG_CHUNK if is_quick else _SHORT_CHUNK)

    def is_current(self, context: Workspace, band: int) -> bool:
        """Whether its cache holds its whole text, as the decoder of `band` reads it."""
        is_whole = len(context._tokens) <= context.length
        return is_whole and (context._filler == (self._variant, band) or not context.length)

    def step_together(
        self,
        contexts: Sequence[Workspace],
        band: int,
        head: Head,
        chunks: Sequence[Sequence[int]],
        inputs: Mapping[str, Any],
        loop: Loop,
    ) -> Generator[Step, None, None]:
        """Appends a chunk to each of `contexts`, which are current. It recovers from nothing."""
        tokens = np.array([*itertools.chain.from_iterable(chunks)], np.int32)
        program, lengths = self.program(head, band), [*map(len, chunks)]
        fed = dict(enumerate(chunks))
        steps = run_steps(
            program, contexts, {**inputs, "tokens": tokens}, lengths=lengths, loop=loop
        )
        with closing(steps):
            for step in steps:
                for index in step.stepped:
                    context = contexts[index]
                    context._filler = self._variant, band
                    if len(context._tokens) + len(fed[index]) == context.length:
                        context._tokens += fed[index]
                yield step
                if loop.steps > 1 and step.stepped:
                    drawn = step.outputs[NEXT][:, None].tolist()
                    fed = dict(zip(step.stepped, drawn, strict=True))

    def feed(
        self,
        context: Workspace,
        head: Head,
        tokens: Sequence[int],
        inputs: Mapping[str, Any],
        band: int | None = None,
    ) -> list[Outputs]:
        """Appends `tokens` to the context. Returns the outputs of each chunk.

        `inputs` are the program's others. Those with a row for each token are cut up too. `band`
        is by default that of the text's new length.
        """
        start = text_length(context)
        band = self.band_for(start + len(tokens)) if band is None else band

        def attempt() -> list[Outputs]:
            self._catch_up(context, band, inputs)
            return list(self._read(context, band, head, tokens, inputs))

        try:
            return attempt()
        except WorkspaceLostError:
            if len(context._tokens) < start:
                raise
        self._reopen(context, start)
        return attempt()

    def empty(self, context: Workspace) -> None:
        """Frees its cache. Its next step reads the text again."""
        if len(context._tokens) < context.length:
            raise invalid("the text must be read again, but a part of it is not known")
        text = list(context._tokens)
        context.truncate(0)
        context._tokens[:] = text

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

    def _retrying(self, call: Callable[[], _Result]) -> _Result:
        """`call()`, after putting back any weights that the server has lost."""
        call = functools.partial(self._file.retrying, call)
        for adapter in self._adapters:
            call = functools.partial(adapter.retrying, call)
        return call()

    def _reopen(self, context: Workspace, length: int) -> None:
        text = context._tokens[:length]
        self._retrying(context._reopen)
        context._tokens[:] = text

    def _catch_up(self, context: Workspace, band: int, inputs: Mapping[str, Any]) -> None:
        """Makes the cache hold the context's whole text, as the decoder of `band` reads it."""
        if context.length and context._filler != (self._variant, band):
            self.empty(context)
        context._filler = self._variant, band
        if len(context._tokens) > context.length:
            own = {name: value for name, value in inputs.items() if not is_of_head(name)}
            list(self._read(context, band, GREEDY, context._tokens[context.length :], own))

    def _read(
        self,
        context: Workspace,
        band: int,
        head: Head,
        tokens: Sequence[int],
        inputs: Mapping[str, Any],
    ) -> Iterator[Outputs]:
        program, size = self.program(head, band), self.chunk_tokens(context)
        if head == ALL_LOGITS:
            size = min(size, max(_LOGITS_CHUNK_BYTES // (4 * self.vocabulary_size), 1))
        by_token = [
            name
            for name, kind in program._inputs.items()
            if kind.shape[:1] == (TOKENS,) and np.shape(inputs.get(name, 0))[:1] == (len(tokens),)
        ]
        for start in range(0, len(tokens), size):
            chunk, position = tokens[start : start + size], context.length
            given = {**inputs, "tokens": np.array(chunk, np.int32)}
            given |= {name: inputs[name][start : start + size] for name in by_token}
            outputs = self._retrying(functools.partial(context.run, program, given))
            if len(context._tokens) == position:
                context._tokens += chunk
            yield outputs
