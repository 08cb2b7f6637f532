"""Iterators that wait for a server, for `async for`."""

from __future__ import annotations

import functools
import weakref
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import Any, TypeVar

from ballast import _stepping
from ballast._errors import invalid
from ballast._program import Program
from ballast._tensors import Array
from ballast.aio._client import Workspace
from ballast.aio._tasks import Tasks

_T = TypeVar("_T")
_Items = TypeVar("_Items", bound="Items[Any]")

_END: Any = object()


class Items(AsyncIterator[_T]):
    """Dropping it, `aclose`, or the end of an `async with` stops the work."""

    def __init__(self, tasks: Tasks, make: Callable[[], Any]) -> None:
        """`make` gives the synchronous iterator, when that is first needed."""
        self._tasks = tasks
        self._make = make

    @functools.cached_property
    def _core(self) -> Any:
        core = self._make()
        weakref.finalize(self, self._tasks.clean_up, core.close).atexit = False
        return core

    async def __anext__(self) -> _T:
        item: _T = await self._tasks.run(lambda: next(self._core, _END))
        if item is _END:
            raise StopAsyncIteration
        return item

    async def aclose(self) -> None:
        await self._tasks.finish(lambda: self._core.close())

    async def __aenter__(self: _Items) -> _Items:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()


def run_steps(
    program: Program,
    workspaces: Sequence[Workspace],
    inputs: Mapping[str, Array],
    *,
    lengths: Sequence[int] | None = None,
    loop: _stepping.Loop | None = None,
) -> Items[_stepping.Step]:
    """As `ballast.run_steps`."""
    if not workspaces:
        raise invalid("there is no workspace to step")
    cores = [workspace._core for workspace in workspaces]
    steps = _stepping.run_steps(program, cores, inputs, lengths=lengths, loop=loop)
    return Items(workspaces[0]._tasks, lambda: steps)
