"""What `Encoder` and `Reranker` share: a folder that is opened whole, and run in batches."""

from __future__ import annotations

import functools
import os
import posixpath
from collections.abc import Callable, Collection, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from ballast._client import Client
from ballast._errors import invalid
from ballast._program import Program
from ballast._weights import Progress
from ballast.models._bert import Bert
from ballast.models._bert_config import FAMILIES
from ballast.models._encoder_tokenizer import EncoderTokenizer
from ballast.models._file import ModelFile, unsupported
from ballast.models._network import Batch, Network, Text
from ballast.models._sentence_files import SentenceFiles, read_settings
from ballast.models._traced_encoder import TracedEncoder

# The last Linear of a classifier.
_HEADS = ("classifier.weight", "classifier.out_proj.weight", "score.weight")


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

    def open(self, *, classifies: bool, traced: bool | None) -> None:
        file, config = self.file, self._config
        if "adapter_config.json" in file.documents:
            raise unsupported(f"{file.path} has an adapter_config.json: merge the adapter first")
        self.sentence_files.read(classifies=classifies)
        if traced is None:
            traced = config.need("model_type", str) not in FAMILIES
        self.tokenizer = tokenizer = EncoderTokenizer(file, config, self.sentence_files)
        self.network: Network
        if traced:
            network = TracedEncoder(
                file, config, classifies=classifies, has_types=tokenizer.has_types
            )
            # A text is never cut shorter than the folder says. If it is too long, `run` refuses.
            tokenizer.cut_at(None if self.sentence_files.max_tokens else network.positions)
            self.network = network
        else:
            self.network = Bert(file, config, classifies=classifies)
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
            self.network.try_padding(lambda program, batch: self._run(self.bind(program), batch))

    def bind(self, program: Program) -> Program:
        for file in self._files:
            file.bind(program)
        return program

    def run(
        self, program: Callable[[Collection[str]], Program], texts: Sequence[Text], width: int
    ) -> NDArray[np.float32]:
        """The only output, [texts, width], of the `program` that takes each batch's inputs."""
        longest = self.network.max_tokens
        for place, text in enumerate(texts):
            if not text.ids:
                raise invalid(f"text {place} has no tokens")
            if longest is not None and len(text.ids) > longest:
                count = len(text.ids)
                raise invalid(f"text {place} has {count} tokens, more than the model's {longest}")
        rows = np.empty((len(texts), width), np.float32)
        for batch in self.network.batches(texts, self._batch_tokens):
            call = functools.partial(self._run, program(batch.inputs), batch)
            for file in self._files:
                call = functools.partial(file.retrying, call)
            rows[list(batch.places)] = call()
        return rows

    def _run(self, program: Program, batch: Batch) -> NDArray[np.float32]:
        outputs = self._client.run(
            program, batch.inputs, lengths=batch.lengths, device=self._device
        )
        result: NDArray[np.float32] = next(iter(outputs.values()))
        return result
