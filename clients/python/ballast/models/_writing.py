"""Writes any number of texts from one thread: opens and closes their contexts, between rounds."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import closing

from ballast._workspace import Workspace
from ballast.models._rounds import MOST_TEXTS, Rounds
from ballast.models._steps import Steps, text_length
from ballast.models._text import Text
from ballast.models._turns import Progress


def write_in(rounds: Rounds, text: Text, context: Workspace) -> Progress:
    """One text, in a context that stays open."""
    text.open(context, text_length(context), rounds.steps.trained_length)
    with text.resources:
        while not text.is_over:
            yield from rounds.run([text])


def write_all(rounds: Rounds, texts: Sequence[Text], origin: Workspace | None) -> Progress:
    """`texts` and their twins, each in a context of its own. Those begin as forks of `origin`."""
    with rounds.steps.workspace() if origin is None else rounds.steps.fork(origin) as root:
        if len(texts) == 1 and not texts[0].twins:
            yield from write_in(rounds, texts[0], root)
        else:
            yield from _write_in_forks(rounds, deque(texts), root)


def _write_in_forks(rounds: Rounds, waiting: deque[Text], root: Workspace) -> Progress:
    """Forks are on one server, where new workspaces would be spread over the replicas."""
    steps = rounds.steps
    under_way: list[Text] = []
    try:
        while waiting or under_way:
            while waiting and len(under_way) < MOST_TEXTS:
                under_way.append(text := waiting.popleft())
                _open_in_fork(steps, text, root, text_length(root))
            under_way = [each for text in under_way for each in _with_twins(steps, text)]
            with closing(rounds.run(under_way, others_wait=bool(waiting))) as progress:
                for changed in progress:
                    _close(text for text in changed if text.is_over)
                    yield changed
            _close(text for text in under_way if text.is_over)
            under_way = [text for text in under_way if text.twins or not text.is_over]
    finally:
        _close(under_way)


def _open_in_fork(steps: Steps, text: Text, source: Workspace, start: int) -> None:
    text.open(text.resources.enter_context(steps.fork(source)), start, steps.trained_length)


def _close(texts: Iterable[Text]) -> None:
    for text in texts:
        text.context = None
        text.resources.close()


def _with_twins(steps: Steps, text: Text) -> list[Text]:
    """It, and its twins if only the prompt's last token is left to read."""
    if not text.twins or (not text.is_over and len(text.to_read()) > 1):
        return [text]
    twins, text.twins = text.twins, []
    for twin in twins:
        twin.outputs += text.outputs
        twin.error = text.error
        if text.context is not None and text.error is None:
            _open_in_fork(steps, twin, text.context, text.start)
    return [text, *twins]
