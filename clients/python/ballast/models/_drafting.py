"""Two ways to guess the tokens that come next. A guess can only save steps, never change a text."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field

from ballast._workspace import Workspace
from ballast.models._rounds import Rounds
from ballast.models._steps import Steps, hide, shared_length, text_length
from ballast.models._text import Text

_MATCH_LENGTHS = (4, 3, 2)  # One token alone says too little.


def _before_chosen(text: Text) -> list[int]:
    assert text.context is not None
    return text.context._tokens[: text.start] + text.prompt


@dataclass
class _Index:
    tokens: list[int]
    chosen: int = 0
    """How many of `tokens` the text has chosen."""
    indexed: int = 0
    followers: dict[tuple[int, ...], int] = field(default_factory=dict)
    """Where the token is that last came after a run."""

    def guess(self, count: int) -> list[int]:
        tokens = self.tokens
        for place in range(self.indexed, len(tokens)):
            for length in _MATCH_LENGTHS:
                if length <= place:
                    self.followers[tuple(tokens[place - length : place])] = place
        self.indexed = len(tokens)
        for length in _MATCH_LENGTHS:
            if (first := self.followers.get(tuple(tokens[-length:]))) is not None:
                return (tokens[first : first + count] * count)[:count]  # It may be a short cycle.
        return []


class Lookup:
    """Guesses that a text goes on as it did when it last had the same few tokens."""

    def __init__(self) -> None:
        self._indices: dict[Text, _Index] = {}

    def __call__(self, texts: Sequence[Text], counts: Sequence[int]) -> list[list[int]]:
        return [self._index(text).guess(count) for text, count in zip(texts, counts, strict=True)]

    def _index(self, text: Text) -> _Index:
        if text not in self._indices:
            self._indices[text] = _Index(_before_chosen(text))
            text.resources.callback(self._indices.pop, text)
        index = self._indices[text]
        index.tokens += text.chosen[index.chosen :]
        index.chosen = len(text.chosen)
        return index


class Understudy:
    """Has a smaller model go ahead. It draws with the same seed, so it has the same luck too."""

    def __init__(self, steps: Steps) -> None:
        self._rounds = Rounds(steps)
        self._contexts: dict[Text, Workspace] = {}

    def __call__(self, texts: Sequence[Text], counts: Sequence[int]) -> list[list[int]]:
        drafts = [self._draft(text, count) for text, count in zip(texts, counts, strict=True)]
        while going := [draft for draft in drafts if not draft.is_over]:
            list(self._rounds.run(going))
        guesses = []
        for text, draft in zip(texts, drafts, strict=True):
            if draft.error is not None:
                raise draft.error
            size = text.sampler.vocabulary_size
            guesses.append([min(token, size - 1) for token in draft.chosen[len(text.chosen) :]])
        return guesses

    def _draft(self, text: Text, count: int) -> Text:
        """The same text, in the smaller model's context, with `count` tokens to go."""
        steps = self._rounds.steps
        if text not in self._contexts:
            self._contexts[text] = text.resources.enter_context(steps.workspace())
            text.resources.callback(self._contexts.pop, text)
        context, size = self._contexts[text], steps.vocabulary_size

        sampler = copy.copy(text.sampler)
        sampler.logprobs = None
        prompt, chosen = _before_chosen(text), list(text.chosen)
        if size != sampler.vocabulary_size:  # Models of one family are padded differently.
            sampler.vocabulary_size, sampler.mask = size, None
            prompt, chosen = ([min(token, size - 1) for token in each] for each in (prompt, chosen))
        if wrong := text_length(context) - shared_length(context._tokens, (prompt + chosen)[:-1]):
            hide(context, wrong)
        draft = Text(sampler, prompt, len(chosen) + count, (), None, {}, chosen=chosen)
        draft.open(context, 0, steps.trained_length)
        return draft
