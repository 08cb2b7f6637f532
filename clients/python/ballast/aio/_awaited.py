"""Makes a coroutine of a method of the synchronous client, with its signature and its docstring."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypeVar

from ballast.aio._tasks import Tasks

_Core = TypeVar("_Core", covariant=True)
_P = ParamSpec("_P")
_T = TypeVar("_T")


class Face(Generic[_Core]):
    """What asyncio sees of `core`, a synchronous object whose calls wait through `tasks`."""

    def __init__(self, core: _Core, tasks: Tasks) -> None:
        self._core = core
        self._tasks = tasks


class Forwarding:
    """Shows the public attributes of its `_core`. A subclass lists them, with their types."""

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name.startswith("_") or inspect.ismethod(value := getattr(self._core, name)):
                raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
            return value


def plain(method: Callable[Concatenate[Any, _P], _T]) -> Callable[Concatenate[Any, _P], _T]:
    """For a method that calls no server, and so is not awaited."""

    @functools.wraps(method)
    def call(self: Face[Any], /, *arguments: _P.args, **options: _P.kwargs) -> _T:
        return method(self._core, *arguments, **options)

    return call


def awaited(
    method: Callable[Concatenate[Any, _P], _T], *, finishes: bool = False
) -> Callable[Concatenate[Any, _P], Coroutine[Any, Any, _T]]:
    """If it `finishes`, it goes on to its end when its caller is cancelled."""

    @functools.wraps(method)
    async def call(self: Face[Any], /, *arguments: _P.args, **options: _P.kwargs) -> _T:
        bound = functools.partial(getattr(self._core, method.__name__), *arguments, **options)
        result: _T = await (self._tasks.finish if finishes else self._tasks.run)(bound)
        return result

    return call
