"""What `generate` and `chat` return: texts that are written as they are read."""

from __future__ import annotations

import codecs
import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from typing import TypeVar, overload

from ballast._errors import Error, invalid
from ballast._workspace import Workspace
from ballast.models._rounds import Rounds
from ballast.models._steps import Outputs, joined, text_length
from ballast.models._text import Reason, Text
from ballast.models._tokenizer import Tokenizer
from ballast.models._turns import Progress
from ballast.models._writing import write_all, write_in

_T = TypeVar("_T")


def tokens_of(
    rounds: Rounds, text: Text, workspace: Workspace | None
) -> Generator[int, None, None]:
    """Writes one text, in the caller's workspace if there is one."""

    def settle() -> None:
        """Leaves that holding nothing that the caller has not been given."""
        if workspace is None:
            return
        given = text.start + len(text.prompt) + len(text.written)
        if text_length(workspace) > given:
            rounds.steps.rewind(workspace, given)
        read = text_length(workspace) - text.start
        text.unread = text.prompt[read:] + text.written[max(read - len(text.prompt), 0) :]

    progress = (
        write_all(rounds, [text], None) if workspace is None else write_in(rounds, text, workspace)
    )
    try:
        for _ in progress:
            while text.cleared:
                text.written.append(text.cleared.popleft())
                settle()
                yield text.written[-1]
    finally:
        progress.close()
        if workspace is not None and workspace._loop is not None:
            with suppress(Error):  # The workspace's next call will say.
                workspace._halt()
    settle()
    if text.error is not None:
        raise text.error


def pieces_of(
    text: Text, tokens: Generator[int, None, None], tokenizer: Tokenizer
) -> Generator[str, None, None]:
    """A reply's text, without the space that some vocabularies put before a text."""
    with closing(tokens):
        pieces = spell(text, tokens, tokenizer)
        first = next(pieces, "").removeprefix(" " if tokenizer._codec.adds_space else "")
        yield from filter(None, itertools.chain([first], pieces))


def spell(text: Text, tokens: Iterator[int], tokenizer: Tokenizer) -> Iterator[str]:
    def spellings() -> Iterator[bytes]:
        yield from map(tokenizer._bytes, tokens)
        yield text.stop_strings.remainder if text.stop_strings else b""

    return codecs.iterdecode(spellings(), "utf-8", "replace")


class Generation(Iterator[_T]):
    """An iterator over a text as it is written. Dropping or closing it stops the work."""

    def __init__(
        self, text: Text, items: Generator[_T, None, None], spelled: Callable[[Text], str]
    ) -> None:
        self._text = text
        self._items = items
        self._spelled = spelled

    def __next__(self) -> _T:
        return next(self._items)

    def close(self) -> None:
        self._items.close()

    @property
    def reason(self) -> Reason | None:
        """Why it ended, once it has. "trained_length" means that the text can grow no longer."""
        return None if self._text.cleared else self._text.reason

    @property
    def stop(self) -> int | str | None:
        """The end token or the stop string at which it ended."""
        return None if self._text.cleared else self._text.stop

    @property
    def tokens(self) -> list[int]:
        """Those written so far, without an end token or any part of a stop string."""
        return list(self._text.written)

    @property
    def text(self) -> str:
        """What is written so far, right up to a stop string even if that begins within a token."""
        return self._spelled(self._text)

    @property
    def logprobs(self) -> list[float]:
        """Of each of `tokens`, if they were asked for: the model's own, before any setting."""
        return self._text.logprobs[: len(self._text.written)]

    @property
    def top_logprobs(self) -> list[dict[int, float]]:
        """In the place of each of `tokens`: the likeliest ones, in order, and theirs."""
        return self._text.top_logprobs[: len(self._text.written)]

    @property
    def stop_logprob(self) -> float | None:
        """Likewise of the end token, if it ended at one."""
        logprobs = self._text.logprobs
        return logprobs[-1] if logprobs and self.reason == "end_token" else None

    @property
    def guessed(self) -> int:
        """How many tokens its `draft` has guessed."""
        return self._text.guessed

    @property
    def accepted(self) -> int:
        """How many of those were right, and so saved a step."""
        return self._text.accepted

    @property
    def outputs(self) -> Outputs:
        """What the model's hooks have output so far: the prompt's rows, and then each step's."""
        return joined(self._text.outputs)

    @property
    def unread(self) -> list[int]:
        """The last tokens, which its workspace does not hold yet. The next prompt begins so."""
        return list(self._text.unread)


class Generations(Sequence[Generation[int]]):
    """Texts that are written together. Dropping or closing it stops the work.

    Taking one waits until it is whole, or raises its own error. `stream` gives tokens as they come.
    """

    def __init__(
        self, texts: Sequence[Text], progress: Progress, spelled: Callable[[Text], str]
    ) -> None:
        self._texts = texts
        self._progress = progress
        self._spelled = spelled

    def __len__(self) -> int:
        return len(self._texts)

    @overload
    def __getitem__(self, index: int) -> Generation[int]: ...

    @overload
    def __getitem__(self, index: slice) -> list[Generation[int]]: ...

    def __getitem__(self, index: int | slice) -> Generation[int] | list[Generation[int]]:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        text = self._texts[index]
        while not text.is_over and self._advance() is not None:
            pass
        if text.error is not None:
            raise text.error
        if not text.is_over:
            raise invalid(f"the texts were stopped before number {index} was whole")
        if all(each.is_over for each in reversed(self._texts)):
            self.close()
        return Generation(text, (token for token in text.written), self._spelled)

    def __iter__(self) -> Iterator[Generation[int]]:
        return map(self.__getitem__, range(len(self)))

    def stream(self) -> Iterator[tuple[int, int]]:
        """Each text's index with each of its tokens. At the end, it raises any text's error."""
        indices = {text: index for index, text in enumerate(self._texts)}
        given = [0] * len(self)
        changed: Sequence[Text] | None = self._texts
        while changed is not None:
            for text in changed:
                index = indices[text]
                while given[index] < len(text.written):
                    given[index] += 1
                    yield index, text.written[given[index] - 1]
            changed = self._advance()
        for index, text in enumerate(self._texts):  # Taking a text meanwhile has moved others on.
            yield from ((index, token) for token in text.written[given[index] :])
        for text in self._texts:
            if text.error is not None:
                raise text.error

    def close(self) -> None:
        self._progress.close()

    def _advance(self) -> Sequence[Text] | None:
        changed = next(self._progress, None)
        for text in changed or ():
            text.written += text.cleared
            text.cleared.clear()
        return changed
