"""`Client` and `Workspace` for asyncio. All of their logic is that of the synchronous ones."""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Generator, Sequence
from typing import Any, TypeVar

from ballast import _client, _compute, _workspace
from ballast._channel import Channel
from ballast._program import Program
from ballast._records import Reply
from ballast._route import Route, Tls
from ballast.aio._awaited import Face, awaited
from ballast.aio._channel import TaskChannel
from ballast.aio._tasks import Tasks

_Core = TypeVar("_Core", bound=_compute.Compute, covariant=True)


class _Runtime(Tasks):
    def channel(self, route: Route) -> Channel:
        return TaskChannel(route)


class _Client(_client.Client):
    def _new_runtime(self) -> _Runtime:
        self.tasks = _Runtime()
        return self.tasks


class Compute(Face[_Core]):
    run = awaited(_compute.Compute.run)
    linear = awaited(_compute.Compute.linear)
    routed_linear = awaited(_compute.Compute.routed_linear)
    attention = awaited(_compute.Compute.attention)
    elementwise = awaited(_compute.Compute.elementwise)
    where = awaited(_compute.Compute.where)
    normalize = awaited(_compute.Compute.normalize)
    softmax = awaited(_compute.Compute.softmax)
    rope = awaited(_compute.Compute.rope)
    gather = awaited(_compute.Compute.gather)
    pool = awaited(_compute.Compute.pool)
    argmax = awaited(_compute.Compute.argmax)
    top_k = awaited(_compute.Compute.top_k)
    sample = awaited(_compute.Compute.sample)
    matmul = awaited(_compute.Compute.matmul)
    convolution = awaited(_compute.Compute.convolution)
    reduce = awaited(_compute.Compute.reduce)
    cumsum = awaited(_compute.Compute.cumsum)
    index_select = awaited(_compute.Compute.index_select)
    take_along = awaited(_compute.Compute.take_along)
    concat = awaited(_compute.Compute.concat)
    pad = awaited(_compute.Compute.pad)
    reshape = awaited(_compute.Compute.reshape)
    slice = awaited(_compute.Compute.slice)
    select = awaited(_compute.Compute.select)
    unsqueeze = awaited(_compute.Compute.unsqueeze)
    transpose = awaited(_compute.Compute.transpose)
    permute = awaited(_compute.Compute.permute)
    expand = awaited(_compute.Compute.expand)
    unfold = awaited(_compute.Compute.unfold)


class Workspace(Compute[_workspace.Workspace]):
    """As `ballast.Workspace`. If a step is cancelled, it carries on from the last answered one."""

    info = awaited(_workspace.Workspace.info)
    keep = awaited(_workspace.Workspace.keep)
    read = awaited(_workspace.Workspace.read)
    drop = awaited(_workspace.Workspace.drop)
    truncate = awaited(_workspace.Workspace.truncate, finishes=True)
    close = awaited(_workspace.Workspace.close, finishes=True)

    async def __aenter__(self) -> Workspace:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def fork(self) -> Opening:
        """As `ballast.Workspace.fork`. Await the result, or use it in `async with`."""
        return Opening(self._tasks, self._core.fork)

    @property
    def id(self) -> str:
        return self._core.id

    @property
    def device(self) -> str:
        return self._core.device

    @property
    def length(self) -> int:
        return self._core.length


class Opening(Coroutine[Any, Any, Workspace]):
    """A coroutine that opens a workspace. In `async with`, it also closes it."""

    def __init__(self, tasks: Tasks, make: Callable[[], _workspace.Workspace]) -> None:
        async def opened() -> Workspace:
            # Were the call cut off, the server would keep a workspace that nobody can close.
            return Workspace(await tasks.finish(make), tasks)

        self._coroutine = opened()

    def __await__(self) -> Generator[Any, Any, Workspace]:
        return self._coroutine.__await__()

    def send(self, value: Any) -> Any:
        return self._coroutine.send(value)

    def throw(self, *exception: Any) -> Any:
        return self._coroutine.throw(*exception)

    def close(self) -> None:
        self._coroutine.close()

    async def __aenter__(self) -> Workspace:
        self._workspace = await self
        return self._workspace

    async def __aexit__(self, *exception: object) -> None:
        await self._workspace.close()


class Client(Compute[_client.Client]):
    """As `ballast.Client`. Any number of tasks may share one, on one event loop."""

    info = awaited(_client.Client.info)
    register = awaited(_client.Client.register)
    publish = awaited(_client.Client.publish)
    unpublish = awaited(_client.Client.unpublish)
    published = awaited(_client.Client.published)
    workspaces = awaited(_client.Client.workspaces)
    close_workspace = awaited(_client.Client.close_workspace)
    upload = awaited(_client.Client.upload)
    load = awaited(_client.Client.load)
    weights = awaited(_client.Client.weights)
    weight = awaited(_client.Client.weight)
    read = awaited(_client.Client.read)
    dequantize = awaited(_client.Client.dequantize)
    delete = awaited(_client.Client.delete)
    pin = awaited(_client.Client.pin)
    unpin = awaited(_client.Client.unpin)
    prefetch = awaited(_client.Client.prefetch)
    evict = awaited(_client.Client.evict)
    close = awaited(_client.Client.close, finishes=True)

    def __init__(
        self,
        target: str | Sequence[str] = _client.DEFAULT_TARGET,
        *,
        token: str | None = None,
        tls: Tls | bool = False,
        timeout: float = _client.DEFAULT_TIMEOUT,
        retry_for: float = _client.DEFAULT_RETRY_FOR,
    ) -> None:
        core = _Client(target, token=token, tls=tls, timeout=timeout, retry_for=retry_for)
        self.__setstate__(core)

    def __getstate__(self) -> _client.Client:
        return self._core

    def __setstate__(self, core: _Client) -> None:
        super().__init__(core, core.tasks)

    async def __aenter__(self) -> Client:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    @property
    def last_reply(self) -> Reply | None:
        """Where this task's last successful computation ran, and how long it took."""
        return self._core.last_reply

    def workspace(
        self,
        program: Program | None = None,
        *,
        device: str | None = None,
        idle_timeout: float | None = None,
    ) -> Opening:
        """As `ballast.Client.workspace`. Await the result, or use it in `async with`."""
        core = self._core
        return Opening(
            self._tasks, lambda: core.workspace(program, device=device, idle_timeout=idle_timeout)
        )
