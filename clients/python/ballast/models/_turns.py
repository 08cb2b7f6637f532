"""A text's part in one request: what it sends, and what it takes from the reply."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Generator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from ballast._stepping import divided
from ballast._workspace import Workspace
from ballast.models._heads import LOGITS, LOGPROB, NEXT, TOP_LOGPROBS, TOP_TOKENS, is_of_head
from ballast.models._sampling import head_for, inputs_for, program_after_processor
from ballast.models._steps import Outputs, hide, reveal
from ballast.models._text import Text

Progress: TypeAlias = Generator[Sequence[Text], None, None]
"""Each item is one step, as the texts that it may have changed."""


class Turn(NamedTuple):
    text: Text
    context: Workspace
    chunk: list[int]
    draws: bool
    """Otherwise there is more to read, and what the step draws means nothing."""
    guesses: Sequence[int] = ()
    """They follow the chunk, which is then one token, and the step draws after each."""


def take_step(
    turns: Sequence[Turn], lengths: Sequence[int], outputs: Outputs, by_token: Collection[str] = ()
) -> None:
    """Gives each text its token, and its rows of what the model's hooks have returned."""
    rows = divided({n: rows for n, rows in outputs.items() if not is_of_head(n)}, lengths, by_token)
    draws = _draws(outputs)
    for row, turn in enumerate(turns):
        text = turn.text
        if text.is_over:
            continue
        if rows:
            text.outputs.append({name: parts[row] for name, parts in rows.items()})
        if turn.draws and LOGITS in outputs:
            _draw_after_processor(turn, outputs[LOGITS][row])
        elif turn.draws:
            _take_token(text, draws, row)


def take_checked_guesses(turns: Sequence[Turn], outputs: Outputs) -> Progress:
    """Takes each text's draws for as long as they are its guesses, and then one more.

    Each is the draw that a plain step would have made, so guesses never change a text. A context
    gets a guess only once the caller has had it, as if the server were ahead in a loop.
    """
    draws = _draws(outputs)
    starts = itertools.accumulate((1 + len(turn.guesses) for turn in turns), initial=0)
    going = [
        (turn, start, hide(turn.context, len(turn.guesses)))
        for turn, start in zip(turns, starts, strict=False)
    ]
    for turn in turns:
        turn.text.guessed += len(turn.guesses)
        turn.text.streak = 0
    for place in itertools.count():
        for turn, start, _ in going:
            _take_token(turn.text, draws, start + place)
        yield [turn.text for turn, _, _ in going]
        going = [
            (turn, start, hidden)
            for turn, start, hidden in going
            if not turn.text.is_over
            and list(turn.guesses[place : place + 1]) == turn.text.chosen[-1:]
            and reveal(turn.context, hidden, turn.guesses[place])
        ]
        for turn, _, _ in going:
            turn.text.accepted += 1
            turn.text.streak += 1
        if not going:
            return


def _draws(outputs: Outputs) -> dict[str, Any]:
    names = (NEXT, LOGPROB, TOP_TOKENS, TOP_LOGPROBS)
    return {name: outputs[name].tolist() for name in names if name in outputs}


def _take_token(text: Text, draws: Mapping[str, Any], row: int) -> None:
    if (count := text.sampler.logprobs) is not None:
        text.logprobs.append(draws[LOGPROB][row])
        top = (draws[name][row][:count] for name in (TOP_TOKENS, TOP_LOGPROBS))
        text.top_logprobs.append(dict(zip(*top, strict=True)) if count else {})
    text.add(draws[NEXT][row])


def _draw_after_processor(turn: Turn, logits: Any) -> None:
    """The same op draws as without one, at the same position, and so with the same luck."""
    text, context, sampler = turn.text, turn.context, turn.text.sampler
    head = head_for([sampler], len(text.chosen))
    program = program_after_processor(head, sampler.vocabulary_size)
    try:
        inputs = inputs_for(head, [sampler], [text.chosen])
        inputs[LOGITS] = sampler.process(text.chosen, logits)[None]
        position = context.length - 1
        outputs = context._client.run(program, inputs, position=position, device=context.device)
    except Exception as error:
        text.error = error
    else:
        _take_token(text, _draws(outputs), 0)
