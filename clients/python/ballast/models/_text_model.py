"""What `Encoder` and `Reranker` share: a folder that is opened whole, and run in batches."""

from __future__ import annotations

import functools
import os
import posixpath
import sys
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from ballast._client import Client
from ballast._errors import invalid
from ballast._pipeline import Run, run_all
from ballast._program import Program
from ballast._tensors import Array
from ballast._weights import Progress
from ballast.models._bert import Bert
from ballast.models._bert_config import FAMILIES
from ballast.models._dtypes import check_dtype, settle_dtype
from ballast.models._encoder_tokenizer import EncoderTokenizer
from ballast.models._file import ModelFile, unsupported
from ballast.models._network import Batch, Network, Text
from ballast.models._sentence_files import SentenceFiles, read_settings
from ballast.models._traced_encoder import TracedEncoder

# The last Linear of a classifier.
_HEADS = ("classifier.weight", "classifier.out_proj.weight", "score.weight")
# The values of these outgrow F16, even where their weights are stored in it.
_WIDE_RANGE = ("t5", "mt5", "umt5", "longt5")
_TOKENIZED_TOGETHER = 128  # Few, so that the server works on some while the next are tokenized.
_SECONDS_WITHOUT_BAR = 1

BATCH_TOKENS = 16384

_Given = TypeVar("_Given")


def listed(texts: Iterable[object], taker: str) -> list[object]:
    if isinstance(texts, str | bytes):
        raise invalid(f"{taker} takes a list of texts, not one string")
    return list(texts)


def checked(text: object) -> str:
    """`text`, if it is text."""
    if not isinstance(text, str):
        raise invalid(f"a text is a string, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise invalid(f"a text has half a character, {text[error.start]!r}") from None
    return text


@contextmanager
def _bar_if_long() -> Iterator[Progress]:
    start = time.monotonic()
    with ExitStack() as stack:
        bar: Progress | None = None

        def show(done: int, total: int) -> None:
            nonlocal bar
            is_long = done < total and time.monotonic() - start > _SECONDS_WITHOUT_BAR
            if bar is None and is_long and sys.stderr is not None and sys.stderr.isatty():
                from ballast._terminal import progress_bar

                bar = stack.enter_context(progress_bar("texts", of_bytes=False))
            if bar is not None:
                bar(done, total)

        yield show


class TextModel:
    """First it only looks, so that its owner can refuse a folder for another job. Then `open`."""

    def __init__(
        self,
        client: Client,
        path: str | os.PathLike[str],
        prefix: str | None,
        device: str | None,
        quantize: str | None,
        batch_tokens: int,
    ) -> None:
        self._client = client
        self._prefix = prefix
        self._device = device
        self._batch_tokens = batch_tokens
        self.file = file = ModelFile(client, path, prefix, device, quantize=quantize)
        self._files = [file]
        self._config = read_settings(file, "config.json", needed=True)
        self.architecture = str(next(iter(self._config.get("architectures", list, [])), ""))
        self.sentence_files = SentenceFiles(file)
        self.labels = next((file.shapes[name][0] for name in _HEADS if name in file.shapes), None)

    @property
    def is_classifier(self) -> bool:
        """Whether it gives logits for a whole text, by its name or else by its tensors."""
        if self.architecture:
            return self.architecture.endswith("ForSequenceClassification")
        return self.labels is not None

    def open(self, dtype: str | None, *, classifies: bool, traced: bool | None) -> None:
        file, config = self.file, self._config
        check_dtype("dtype", dtype)
        self.dtype = settle_dtype(file, dtype)
        if dtype is None and self.dtype == "f16" and config.need("model_type", str) in _WIDE_RANGE:
            self.dtype = "f32"
        if "adapter_config.json" in file.documents:
            raise unsupported(f"{file.path} has an adapter_config.json: merge the adapter first")
        self.sentence_files.read(classifies=classifies)
        if traced is None:
            traced = config.need("model_type", str) not in FAMILIES
        self.tokenizer = tokenizer = EncoderTokenizer(file, config, self.sentence_files)
        self.network: Network
        if traced:
            network = TracedEncoder(
                file, config, self.dtype, classifies=classifies, has_types=tokenizer.has_types
            )
            # A text is never cut shorter than the folder says. If it is too long, `run` refuses.
            tokenizer.cut_at(None if self.sentence_files.max_tokens else network.positions)
            self.network = network
        else:
            self.network = Bert(file, config, self.dtype, classifies=classifies)
            tokenizer.cut_at(self.network.max_tokens)

    def open_part(self, folder: str) -> ModelFile:
        """The weights in one of the folder's folders, which are loaded and bound with its own."""
        path = self.file.path
        if path.endswith((".safetensors", ".safetensors.index.json")):
            path = posixpath.dirname(path)
        prefix = None if self._prefix is None else f"{self._prefix}{folder}/"
        part = ModelFile(self._client, posixpath.join(path, folder), prefix, self._device)
        self._files.append(part)
        return part

    def load(self, progress: Progress | None) -> None:
        for file in self._files:
            file.load(progress if file is self.file else None)
        if isinstance(self.network, TracedEncoder):
            self.network.try_padding(
                lambda program, batch: _only(
                    self._run_alone(self._run_of(self.bind(program), batch))
                )
            )

    def bind(self, program: Program) -> Program:
        for file in self._files:
            file.bind(program)
        return program

    def run(
        self,
        program: Callable[[Collection[str]], Program],
        given: Sequence[_Given],
        tokenize: Callable[[Sequence[_Given]], list[Text]],
        width: int,
        progress: Progress | None,
    ) -> NDArray[np.float32]:
        """The only output, [texts, width], of the `program` that takes each batch's inputs."""
        places: deque[Sequence[int]] = deque()

        def runs() -> Iterator[Run]:
            for batch in self.network.batches(self._texts(given, tokenize), self._batch_tokens):
                places.append(batch.places)
                yield self._run_of(program(batch.inputs), batch)

        rows = np.empty((len(given), width), np.float32)
        done = 0
        with _bar_if_long() as bar, closing(run_all(self._client, runs(), self._run_alone)) as each:
            for result in map(_only, each):
                if self.dtype == "f16" and not np.isfinite(result).all():
                    raise invalid(f'the values of {self.file.path} outgrow f16: use dtype="f32"')
                rows[places.popleft()] = result
                done += len(result)
                (progress or bar)(done, len(given))
        return rows

    def _texts(
        self, given: Sequence[_Given], tokenize: Callable[[Sequence[_Given]], list[Text]]
    ) -> Iterator[Text]:
        longest = self.network.max_tokens
        for start in range(0, len(given), _TOKENIZED_TOGETHER):
            texts = tokenize(given[start : start + _TOKENIZED_TOGETHER])
            for place, text in enumerate(texts, start):
                count = len(text.ids)
                if count == 0:
                    raise invalid(f"text {place} has no tokens")
                if longest is not None and count > longest:
                    raise invalid(
                        f"text {place} has {count} tokens, more than the model's {longest}"
                    )
            yield from texts

    def _run_of(self, program: Program, batch: Batch) -> Run:
        return Run(program, batch.inputs, batch.lengths, self._device)

    def _run_alone(self, run: Run) -> dict[str, Array]:
        call = functools.partial(
            self._client.run, run.program, run.inputs, lengths=run.lengths, device=run.device
        )
        for file in self._files:
            call = functools.partial(file.retrying, call)
        return call()


def _only(outputs: dict[str, Array]) -> NDArray[np.float32]:
    result: NDArray[np.float32] = next(iter(outputs.values()))
    return result
