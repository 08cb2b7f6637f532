"""The models of `ballast.models`, for asyncio. Make each with `await Model.open(client, path)`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from ballast import models
from ballast._errors import invalid
from ballast._program import Program
from ballast.aio._awaited import Face, Forwarding, awaited, plain
from ballast.aio._client import Client, Opening, Workspace
from ballast.aio._generation import Generation, Generations
from ballast.models._chat import Message
from ballast.models._choosing import Choosing, Each

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["CausalLM", "Encoder", "Generation", "Generations", "Reranker"]

_P = ParamSpec("_P")
_Model = TypeVar("_Model", bound=Face[Any])


class _Opener(Generic[_P]):
    """A class method that takes the arguments of `kind`, with clients for asyncio."""

    def __init__(self, kind: Callable[Concatenate[Any, _P], object]) -> None:
        self._kind = kind

    def __get__(
        self, _: object, face: type[_Model]
    ) -> Callable[Concatenate[Client | Sequence[Client], _P], Coroutine[Any, Any, _Model]]:
        @functools.wraps(self._kind, updated=())
        async def open(given: Any, /, *arguments: _P.args, **options: _P.kwargs) -> _Model:
            clients = given if isinstance(given, Sequence) else [given]
            if not clients or not all(isinstance(client, Client) for client in clients):
                raise invalid("a model for asyncio takes one ballast.aio.Client, or several")
            for client in clients:
                client._tasks.attach()
            cores = [client._core for client in clients] if clients is given else given._core
            tasks = clients[0]._tasks
            return face(await tasks.run(lambda: self._kind(cores, *arguments, **options)), tasks)

        return open


def _variant(
    method: Callable[Concatenate[Any, _P], models.CausalLM],
) -> Callable[Concatenate[Any, _P], Coroutine[Any, Any, CausalLM]]:
    @functools.wraps(method)
    async def call(self: CausalLM, /, *arguments: _P.args, **options: _P.kwargs) -> CausalLM:
        return CausalLM(await awaited(method)(self, *arguments, **options), self._tasks)

    return call


class CausalLM(Face[models.CausalLM], Forwarding):
    """As `ballast.models.CausalLM`. Any number of tasks may share one."""

    metadata: dict[str, Any]
    layer_count: int
    trained_length: int | None
    program: Program
    tokenizer: models.Tokenizer
    end_tokens: frozenset[int]

    open = _Opener(models.CausalLM)
    with_adapter = _variant(models.CausalLM.with_adapter)
    with_hooks = _variant(models.CausalLM.with_hooks)
    unembed = plain(models.CausalLM.unembed)
    chat_prompt = plain(models.CausalLM.chat_prompt)
    token_bytes = plain(models.CausalLM.token_bytes)

    def workspace(self) -> Opening:
        """An empty context. Await the result, or use it in `async with`."""
        return Opening(self._tasks, self._core.workspace)

    @overload
    def generate(  # type: ignore[overload-overlap]
        self,
        tokens: Sequence[int],
        max_tokens: int = ...,
        *,
        n: None = None,
        workspace: Workspace | None = ...,
        inputs: Mapping[str, Any] | None = ...,
        **choosing: Unpack[Choosing],
    ) -> Generation[int]: ...

    @overload
    def generate(
        self,
        tokens: Sequence[int] | Sequence[Sequence[int]],
        max_tokens: Each[int] = ...,
        *,
        n: int | None = None,
        workspace: Workspace | None = ...,
        inputs: Mapping[str, Any] | None = ...,
        **choosing: Unpack[Choosing],
    ) -> Generations: ...

    def generate(
        self,
        tokens: Sequence[int] | Sequence[Sequence[int]],
        max_tokens: Each[int] = 256,
        *,
        n: int | None = None,
        workspace: Workspace | None = None,
        inputs: Mapping[str, Any] | None = None,
        **choosing: Unpack[Choosing],
    ) -> Generation[int] | Generations:
        """As `ballast.models.CausalLM.generate`. Await the result, or use it in `async for`."""
        options = _with_cores({**choosing, "n": n, "workspace": workspace, "inputs": inputs})
        core = self._core.generate(tokens, max_tokens, **options)
        if isinstance(core, models.Generations):
            return Generations(self._tasks, core)
        return Generation(self._tasks, lambda: core)

    def chat(
        self,
        messages: Sequence[Message],
        max_tokens: int = 256,
        *,
        variables: Mapping[str, Any] | None = None,
        template: str | None = None,
        workspace: Workspace | None = None,
        inputs: Mapping[str, Any] | None = None,
        **choosing: Unpack[Choosing],
    ) -> Generation[str]:
        """As `ballast.models.CausalLM.chat`. Await the result, or use it in `async for`."""
        options = _with_cores({**choosing, "workspace": workspace, "inputs": inputs})
        options |= {"variables": variables, "template": template}
        start = functools.partial(self._core.chat, list(messages), max_tokens, **options)
        return Generation(self._tasks, start)

    async def logits(
        self,
        tokens: Sequence[int],
        *,
        workspace: Workspace | None = None,
        inputs: Mapping[str, Any] | None = None,
    ) -> NDArray[np.float32]:
        """[tokens, vocabulary]: the scores for what follows each of `tokens`."""
        options = _with_cores({"workspace": workspace, "inputs": inputs})
        return await self._tasks.run(lambda: self._core.logits(tokens, **options))

    async def outputs(
        self,
        tokens: Sequence[int],
        *,
        logits: bool = False,
        workspace: Workspace | None = None,
        inputs: Mapping[str, Any] | None = None,
    ) -> dict[str, NDArray[Any]]:
        """What the model's hooks output for `tokens`, by name, and if asked for, "logits"."""
        options = _with_cores({"logits": logits, "workspace": workspace, "inputs": inputs})
        return await self._tasks.run(lambda: self._core.outputs(tokens, **options))


class Encoder(Face[models.Encoder], Forwarding):
    """As `ballast.models.Encoder`."""

    width: int
    max_tokens: int | None
    prompts: dict[str, str]
    program: Program

    open = _Opener(models.Encoder)
    embed = awaited(models.Encoder.embed)


class Reranker(Face[models.Reranker], Forwarding):
    """As `ballast.models.Reranker`."""

    max_tokens: int | None
    prompts: dict[str, str]
    program: Program

    open = _Opener(models.Reranker)
    score = awaited(models.Reranker.score)


def _with_cores(options: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value._core if isinstance(value, Face) else value for name, value in options.items()
    }
