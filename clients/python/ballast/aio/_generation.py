"""What `generate` and `chat` return under asyncio."""

from __future__ import annotations

from collections.abc import AsyncIterator, Generator
from typing import Any, TypeVar

from ballast import models
from ballast.aio._awaited import Forwarding
from ballast.aio._items import Items
from ballast.aio._tasks import Tasks
from ballast.models._steps import Outputs
from ballast.models._text import Reason

_T = TypeVar("_T")


class Generation(Items[_T], Forwarding):
    """As `ballast.models.Generation`, for `async for`. Awaiting it writes the whole text."""

    reason: Reason | None
    stop: int | str | None
    tokens: list[int]
    text: str
    logprobs: list[float]
    top_logprobs: list[dict[int, float]]
    stop_logprob: float | None
    guessed: int
    accepted: int
    outputs: Outputs
    unread: list[int]

    def __await__(self) -> Generator[Any, Any, Generation[_T]]:
        yield from self._tasks.run(lambda: list(self._core)).__await__()
        return self


class Generations(Items[models.Generation[int]]):
    """As `ballast.models.Generations`. `async for` gives the texts in order, each once it is whole,
    and awaiting it gives a list of them all. Those are plain iterators.
    """

    def __init__(self, tasks: Tasks, core: models.Generations) -> None:
        super().__init__(tasks, lambda: core)
        self._texts = iter(self._core)

    def __len__(self) -> int:
        return len(self._core)

    async def __anext__(self) -> models.Generation[int]:
        text: models.Generation[int] | None = await self._tasks.run(lambda: next(self._texts, None))
        if text is None:
            raise StopAsyncIteration
        return text

    def __await__(self) -> Generator[Any, Any, list[models.Generation[int]]]:
        return self._tasks.run(lambda: list(self._core)).__await__()

    async def __getitem__(self, index: int) -> models.Generation[int]:
        text: models.Generation[int] = await self._tasks.run(lambda: self._core[index])
        return text

    def stream(self) -> AsyncIterator[tuple[int, int]]:
        """Each text's index with each of its tokens. At the end, it raises any text's error."""
        return Items(self._tasks, lambda: self._core.stream())
