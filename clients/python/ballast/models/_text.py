"""The state of one text as it is written, and why it ended."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from ballast._errors import invalid
from ballast._workspace import Workspace
from ballast.models._sampling import Sampler
from ballast.models._steps import Outputs, text_length
from ballast.models._stopping import StopStrings

Reason: TypeAlias = Literal["end_token", "stop_string", "max_tokens", "trained_length"]


@dataclass(eq=False)
class Text:
    """A token is first chosen, then cleared of stop strings, then written: given to the caller."""

    sampler: Sampler
    prompt: list[int]
    max_tokens: int
    end_tokens: Collection[int]
    stop_strings: StopStrings | None
    inputs: Mapping[str, Any]
    """What the model's hooks take at each step."""
    twins: list[Text] = field(default_factory=list)
    """Other samples of its prompt. They start from forks of it, once it has read that."""

    context: Workspace | None = None
    resources: ExitStack = field(default_factory=ExitStack)
    """What is to be closed when it is over."""
    start: int = 0
    """The tokens that its context had before the prompt."""
    limit: int = 0
    """The most that it may choose."""
    needs_recovery: bool = False
    """Its last step failed, and the next is to be taken alone."""
    prepared: int = -1
    """How many it had chosen when its sampler was last prepared."""

    guessed: int = 0
    accepted: int = 0
    streak: int = 1
    """How many of its latest guesses were right."""

    chosen: list[int] = field(default_factory=list)
    cleared: deque[int] = field(default_factory=deque)
    written: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[dict[int, float]] = field(default_factory=list)
    outputs: list[Outputs] = field(default_factory=list)
    unread: list[int] = field(default_factory=list)
    reason: Reason | None = None
    stop: int | str | None = None
    error: Exception | None = None

    @property
    def is_over(self) -> bool:
        return self.reason is not None or self.error is not None

    @property
    def reach(self) -> int:
        """How many tokens to guess. With the last that was chosen, they fill a size of batch."""
        return 7 if self.streak >= 3 else 3 if self.streak else 1

    def open(self, context: Workspace, start: int, trained_length: int | None) -> None:
        self.context, self.start, self.limit = context, start, self.max_tokens
        if trained_length is not None:
            self.limit = min(self.limit, trained_length - start - len(self.prompt))
        self.sampler.begin(context._tokens[:start] + self.prompt)
        self._end_if_full()

    def to_read(self) -> list[int]:
        """What its context must be given before it can choose again."""
        assert self.context is not None
        read = text_length(self.context) - self.start
        return self.prompt[read:] + self.chosen[max(read - len(self.prompt), 0) :]

    def prepare(self) -> None:
        """Gets ready to choose the next token. Whatever the caller's mask raises ends the text."""
        try:
            if not self.is_over and not self.to_read():
                raise invalid("another call has added to the workspace of a text under way")
            if not self.is_over and self.prepared < len(self.chosen):
                self.prepared = len(self.chosen)
                self.sampler.prepare(self.chosen)
        except Exception as error:
            self.error = error

    def add(self, token: int) -> None:
        self.chosen.append(token)
        strings = self.stop_strings
        if token in self.end_tokens:
            self._end("end_token", token)
        elif strings is None:
            self.cleared.append(token)
        else:
            self.cleared += strings.add(token)
            if strings.found:
                self._end("stop_string", strings.found)
        self._end_if_full()

    def _end_if_full(self) -> None:
        if len(self.chosen) >= self.limit and self.reason is None:
            self._end("max_tokens" if self.limit == self.max_tokens else "trained_length", None)

    def _end(self, reason: Reason, stop: int | str | None) -> None:
        self.reason, self.stop = reason, stop
        if self.stop_strings:
            self.cleared += self.stop_strings.rest()
