"""Text generation: one round trip a token, with the KV cache in a workspace."""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ballast import _tensors
from ballast._client import Client
from ballast._errors import invalid
from ballast._program import Program
from ballast._weights import Progress
from ballast._workspace import Workspace
from ballast.models._file import ModelFile
from ballast.models._llama import Llama
from ballast.models._tokenizer import Tokenizer

Outputs: TypeAlias = dict[str, Any]

_END_TOKEN_KEYS = [f"tokenizer.ggml.{name}_token_id" for name in ("eos", "eot", "eom")]
_LOGITS_CHUNK_BYTES = 64 << 20


def sample(
    logits: NDArray[Any], temperature: float, top_p: float, generator: np.random.Generator
) -> int:
    """Draws an index of descending `logits`, among the first whose chances add up to `top_p`."""
    cumulative = np.exp((logits.astype(np.float64) - logits[0]) / temperature).cumsum()
    if not np.isfinite(cumulative[-1]):
        raise invalid(f"cannot sample: the model's largest logit is {logits[0]}")
    last = np.searchsorted(cumulative, top_p * cumulative[-1])
    return int(np.searchsorted(cumulative[:last], generator.random() * cumulative[last], "right"))


class CausalLM:
    """A `llama`, `qwen2` or `qwen3` GGUF file on the server. Threads may share one.

    Args:
        prefix: Of the weights' names. By default one that the file is loaded under, or "PATH/".
        cache_dtype: Of the KV cache: "f16", "bf16" or "f32".
        chunk_tokens: The most tokens of a prompt that one request carries.
        progress: Called while the file loads, with the bytes done and in all.

    Attributes:
        metadata: The file's.
        end_tokens: Those that end a text or a turn.
        program: One greedy step, from "tokens" [tokens] to "next" [sequences], both I32.
    """

    def __init__(
        self,
        client: Client,
        path: str | os.PathLike[str],
        *,
        prefix: str | None = None,
        device: str | None = None,
        cache_dtype: str = "f16",
        chunk_tokens: int = 512,
        progress: Progress | None = None,
    ) -> None:
        if chunk_tokens < 1:
            raise invalid(f"chunk_tokens is {chunk_tokens}, not positive")
        file = ModelFile(client, path, prefix, device)
        self._client = client
        self._device = device
        self._chunk_tokens = chunk_tokens
        self._model = Llama(file, cache_dtype)
        self._top_k_programs: dict[int, Program] = {}
        self.metadata = file.metadata
        self.end_tokens = frozenset(file.metadata[k] for k in _END_TOKEN_KEYS if k in file.metadata)
        self.program = p = Program()
        p.output(next=p.argmax(self._model.logits(p, last_only=True)))
        file.load(progress)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        """Built from the file's vocabulary. It needs the `text` extra."""
        return Tokenizer(self.metadata)

    def workspace(self) -> Workspace:
        """An empty context, for `generate` and `logits` to continue from call to call."""
        return self._client.workspace(self.program, device=self._device)

    def generate(
        self,
        tokens: Sequence[int],
        max_tokens: int = 256,
        *,
        temperature: float = 0.0,
        top_k: int = 40,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: Collection[int] | None = None,
        workspace: Workspace | None = None,
    ) -> Iterator[int]:
        """Yields the tokens that follow `tokens`, each as soon as it is known.

        Args:
            temperature: 0 is greedy. Otherwise it samples from the `top_k` likeliest tokens (1024
                at most), cut to the fewest whose chances add up to `top_p`.
            stop: Tokens that end it, and are not yielded. By default `end_tokens`.
            workspace: A context to continue. It is left holding all but the token chosen last.
        """
        prompt = _token_array(tokens)
        if not (temperature >= 0 and 0 < top_p <= 1):
            raise invalid(f"temperature {temperature} is negative, or top_p {top_p} not in (0, 1]")
        generator = np.random.default_rng(seed)
        ends = self.end_tokens if stop is None else stop

        def sampled(outputs: Outputs) -> int:
            rank = sample(outputs["logits"][0], temperature, top_p, generator)
            return int(outputs["candidates"][0, rank])

        def text() -> Iterator[int]:
            with self._context(workspace) as context:
                if temperature:
                    program = self._top_k_program(top_k)
                    chosen = self._steps(context, program, sampled, prompt, max_tokens)
                elif workspace is None:
                    chosen = self._steps_ahead(context, prompt, max_tokens)
                else:
                    chosen = self._steps(context, self.program, _greedy, prompt, max_tokens)
                with closing(chosen):
                    yield from itertools.takewhile(lambda token: token not in ends, chosen)

        return text()

    def logits(
        self, tokens: Sequence[int], *, workspace: Workspace | None = None
    ) -> NDArray[np.float32]:
        """[tokens, vocabulary]: the scores for what follows each of `tokens`."""
        fitting = max(_LOGITS_CHUNK_BYTES // (4 * self._model.vocabulary_size), 1)
        chunk = min(self._chunk_tokens, fitting)
        with self._context(workspace) as context:
            chunks = _feed(context, self._logits_program, _token_array(tokens), chunk)
            return np.concatenate([outputs["logits"] for outputs in chunks])

    def _steps(
        self,
        context: Workspace,
        program: Program,
        choose: Callable[[Outputs], int],
        tokens: NDArray[np.int32],
        count: int,
    ) -> Generator[int, None, None]:
        for _ in range(count):
            *_earlier, outputs = _feed(context, program, tokens, self._chunk_tokens)
            yield (token := choose(outputs))
            tokens = np.array([token], np.int32)

    def _steps_ahead(
        self, context: Workspace, tokens: NDArray[np.int32], count: int
    ) -> Generator[int, None, None]:
        """Greedy steps that each leave their token on the device, so the next need not wait."""
        program, keep = self._chained_program, {"copy": "token"}
        while count > 0:
            *_, first = _feed(context, program, tokens, self._chunk_tokens, keep)
            later = context._run_ahead(program, {"tokens": first["copy"]}, keep, count - 1)
            with closing(later):
                for outputs in itertools.chain([first], later):
                    yield _greedy(outputs)
                    tokens, count = outputs["next"], count - 1

    def _context(self, workspace: Workspace | None) -> AbstractContextManager[Workspace]:
        return self.workspace() if workspace is None else nullcontext(workspace)

    @functools.cached_property
    def _logits_program(self) -> Program:
        p = Program()
        p.output(logits=self._model.logits(p, last_only=False))
        return p

    @functools.cached_property
    def _chained_program(self) -> Program:
        p = Program()
        token = p.argmax(self._model.logits(p, last_only=True))
        p.output(next=token, copy=token.astype("i32"))  # An output is either returned or kept.
        return p

    def _top_k_program(self, k: int) -> Program:
        if k not in self._top_k_programs:
            p = Program()
            last = self._model.logits(p, last_only=True)
            logits, candidates = p.top_k(last, min(k, self._model.vocabulary_size))
            p.output(logits=logits, candidates=candidates)
            self._top_k_programs[k] = p
        return self._top_k_programs[k]


def _token_array(tokens: Sequence[int]) -> NDArray[np.int32]:
    if isinstance(tokens, str):
        raise invalid("a prompt is token ids, not text: use model.tokenizer.encode(text)")
    array = _tensors.as_value(list(tokens), "i32")
    if array.ndim != 1 or array.size == 0:
        raise invalid(f"a prompt is one or more token ids, not an array of shape {array.shape}")
    return array


def _greedy(outputs: Outputs) -> int:
    return int(outputs["next"][0])


def _feed(
    context: Workspace,
    program: Program,
    tokens: NDArray[np.int32],
    chunk: int,
    keep: Mapping[str, str] | None = None,
) -> Iterator[Outputs]:
    """Appends `tokens` to the context, and yields the outputs of each chunk."""
    for start in range(0, len(tokens), chunk):
        yield context.run(program, {"tokens": tokens[start : start + chunk]}, keep=keep)
