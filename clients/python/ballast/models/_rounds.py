"""Takes texts further in rounds of one request each.

A round takes the texts from the oldest on. If all of them only have to go on drawing, the server
loops, and the round has many steps. A text whose step fails takes the next alone, which recovers or
gives the error.

The oldest always finish. A text that finds no memory sits the round out, and if the server can move
nothing aside for it, the youngest gives up its cache, to read its text again later.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any, TypeAlias

import grpc
import numpy as np

from ballast._errors import Error, invalid
from ballast._shapes import SEQUENCES
from ballast._stepping import Loop
from ballast.models._cutting import token_outputs
from ballast.models._heads import LAST_LOGITS, NEXT, Head, is_of_head
from ballast.models._sampling import head_for, inputs_for
from ballast.models._steps import Steps, text_length
from ballast.models._text import Text
from ballast.models._turns import Progress, Turn, take_checked_guesses, take_step

Guess: TypeAlias = Callable[[Sequence[Text], Sequence[int]], list[list[int]]]
"""For each text, at most so many tokens that may come next."""

MOST_TEXTS = 256  # In a round. A larger batch is hardly faster for each, and takes more memory.
# A loop is as long as the text so far, within these. That much is wasted if a caller stops reading.
_LEAST_STEPS, _MOST_STEPS = 256, 512
_STEPS_WHILE_TEXTS_WAIT = 16  # Those can take a finished text's place only in a new round.


class Rounds:
    def __init__(self, steps: Steps, guess: Guess | None = None) -> None:
        self.steps = steps
        self._guess = guess
        self._crowded = False  # Some texts of the last round found no memory.
        self._older: Sequence[Text] = ()  # Than one that gave way, which waits for one to end.

    def run(self, under_way: Sequence[Text], others_wait: bool = False) -> Progress:
        """Takes the first text further, and others that can come along."""
        texts = under_way[:MOST_TEXTS]
        if self._older and not any(text.is_over for text in self._older):
            texts = self._older
        for text in texts:
            text.prepare()
        if not (texts := [text for text in texts if not text.is_over]):
            return
        turns, band, left_out = self._turns(texts)
        if self._goes_alone(turns[0], band):
            self._step_alone(turns[0], band)
            self._give_way(turns[0].text, under_way)
            yield [turns[0].text]
            return

        most = min(max(len(texts[0].chosen), _LEAST_STEPS), _MOST_STEPS)
        if others_wait or len(texts) < len(under_way):
            most = _STEPS_WHILE_TEXTS_WAIT
        count = 1 if left_out and not self._crowded else self._steps_for(turns, band, most)
        self._crowded = stepped = False
        try:
            with closing(
                self._step_together(self._with_guesses(turns, band), band, count)
            ) as steps:
                for changed in steps:
                    stepped = True
                    yield changed
        except Error as error:
            for text in (turn.text for turn in turns if not turn.text.is_over):
                if error.reason in ("workspace_lost", "weight_not_found"):
                    text.needs_recovery = True
                elif not stepped or error.code is grpc.StatusCode.DEADLINE_EXCEEDED:
                    text.error = error
            yield [turn.text for turn in turns]

    def _turns(self, texts: Sequence[Text]) -> tuple[list[Turn], int, bool]:
        """The round's turns, their band, and whether a prompt has to wait for a later round."""
        turns: list[Turn] = []
        kinds = []
        room = 0
        for text in texts:
            turn, band = self._turn(text)
            if self._goes_alone(turn, band):
                return [turn], band, True
            kinds.append((band, turn.context._site(), text.sampler.processor is None))
            if not turns:
                room = 2 * self.steps.chunk_tokens(turn.context)
            if kinds[-1] != kinds[0]:
                continue
            if len(turn.chunk) > max(room, 1):
                return turns, kinds[0][0], True
            room -= len(turn.chunk)
            turns.append(turn)
        return turns, kinds[0][0], False

    def _turn(self, text: Text) -> tuple[Turn, int]:
        assert text.context is not None
        unread = text.to_read()
        chunk = (unread[:-1] if text.twins else unread)[: self.steps.chunk_tokens(text.context)]
        band = self.steps.band_for(text_length(text.context) + len(unread))
        return Turn(text, text.context, chunk, len(chunk) == len(unread)), band

    def _goes_alone(self, turn: Turn, band: int) -> bool:
        return turn.text.needs_recovery or not self.steps.is_current(turn.context, band)

    def _draws_left(self, turn: Turn, band: int) -> int:
        """With this turn's, before its text ends or needs another decoder."""
        left, end = turn.text.limit - len(turn.text.chosen), self.steps.band_end(band)
        return left if end is None else min(left, end - turn.context.length - len(turn.chunk) + 1)

    def _steps_for(self, turns: Sequence[Turn], band: int, most: int) -> int:
        """How many the server can take before the client has something to do."""
        if self._guess or any(turn.text.sampler.decides or not turn.draws for turn in turns):
            return 1
        return min(most, *(self._draws_left(turn, band) for turn in turns))

    def _with_guesses(self, turns: list[Turn], band: int) -> list[Turn]:
        if self._guess is None or not all(turn.draws and len(turn.chunk) == 1 for turn in turns):
            return turns
        counts = [min(turn.text.reach, self._draws_left(turn, band) - 1) for turn in turns]
        guesses = self._guess([turn.text for turn in turns], counts)
        return [turn._replace(guesses=own) for turn, own in zip(turns, guesses, strict=True)]

    def _request(self, turns: Sequence[Turn], band: int, count: int) -> tuple[Head, dict[str, Any]]:
        samplers = [turn.text.sampler for turn in turns]
        written = [turn.text.chosen for turn in turns]
        if checks := any(turn.guesses for turn in turns):
            rows = [(turn, n) for turn in turns for n in range(1 + len(turn.guesses))]
            samplers = [turn.text.sampler for turn, _ in rows]
            written = [[*turn.text.chosen, *turn.guesses[:n]] for turn, n in rows]
        head = LAST_LOGITS
        if samplers[0].processor is None:
            loops = not (self._guess or any(each.decides for each in samplers))
            head = head_for(samplers, max(map(len, written)) + count - 1, loops)
        head = head._replace(each_token=checks)
        program, inputs = self.steps.program(head, band), inputs_for(head, samplers, written)
        if self._guess and not all(map(is_of_head, program._outputs)):
            raise invalid(
                "hooks that return outputs would see wrong guesses, so they take no draft"
            )
        for name, value in turns[0].text.inputs.items():
            inputs[name], kind = value, program._inputs.get(name)
            if kind is not None and kind.shape[:1] == (SEQUENCES,):
                inputs[name] = np.concatenate([turn.text.inputs[name] for turn in turns])
        return head, inputs

    def _step_together(self, turns: Sequence[Turn], band: int, count: int) -> Progress:
        head, inputs = self._request(turns, band, count)
        loop = Loop(count, head.feed(), NEXT, turns[0].text.end_tokens) if count > 1 else Loop(1)
        contexts = [turn.context for turn in turns]
        chunks = [[*turn.chunk, *turn.guesses] for turn in turns]
        lengths = [*map(len, chunks)]
        program = self.steps.program(head, band)
        by_token = () if all(map(is_of_head, program._outputs)) else token_outputs(program)
        with closing(self.steps.step_together(contexts, band, head, chunks, inputs, loop)) as steps:
            for step in steps:
                for index, error in step.failures.items():
                    waits = error.reason == "overloaded" and index > 0
                    self._crowded |= waits
                    turns[index].text.needs_recovery = not waits
                taken = [turns[index] for index in step.stepped]
                if head.each_token:
                    yield from take_checked_guesses(taken, step.outputs)
                else:
                    take_step(
                        taken, [lengths[index] for index in step.stepped], step.outputs, by_token
                    )
                    yield [turn.text for turn in taken]
                if all(turn.text.is_over for turn in taken):
                    return
                lengths = [1] * len(turns)

    def _step_alone(self, turn: Turn, band: int) -> None:
        turn.text.needs_recovery = False
        try:
            head, inputs = self._request([turn], band, 1)
            (outputs,) = self.steps.feed(turn.context, head, turn.chunk, inputs, band)
        except Error as error:
            turn.text.error = error
        else:
            take_step([turn], [len(turn.chunk)], outputs)

    def _give_way(self, text: Text, under_way: Sequence[Text]) -> None:
        """Gives `text` another chance if it has failed for want of memory, and others have some."""
        if not (isinstance(text.error, Error) and text.error.reason == "over_budget"):
            return
        texts = [each for each in under_way if each is text or not each.is_over]
        for index in reversed(range(1, len(texts))):
            context = texts[index].context
            if context is not None and (context.length or texts[index] is text):
                self.steps.empty(context)
                text.error, self._older = None, texts[:index]
                return
