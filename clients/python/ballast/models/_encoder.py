"""Sentence embeddings, equal to those of sentence-transformers and pooled on the server."""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Collection, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from ballast._client import Client
from ballast._errors import invalid
from ballast._program import Program
from ballast._weights import Progress
from ballast.models._file import unsupported
from ballast.models._network import Text
from ballast.models._sentence_head import SentenceHead
from ballast.models._text_model import BATCH_TOKENS, TextModel, checked, listed


class Encoder:
    """A text encoder's Hugging Face folder of safetensors on the server.

    Args:
        prefix, dtype, quantize, progress: As for `CausalLM`.
        traced: Whether to trace the model with `transformers`. By default, unless it is built in.
        pooling: "mean", "first", "last" or "max". By default as the folder's sentence-transformers
            files say, or else the mean.
        normalize: Scale embeddings to length 1. By default as those files say, or else not.
        batch_tokens: The most tokens that one request carries.

    Attributes:
        width: Of an embedding.
        max_tokens: Where texts are cut off.
        prompts: The folder's, by name.
        program: From "tokens" [tokens], divided by lengths, to "embeddings" [sequences, width].
            A traced model may take "input_ids" and "attention_mask" [texts, length] instead.
    """

    def __init__(
        self,
        client: Client,
        path: str | os.PathLike[str],
        *,
        prefix: str | None = None,
        device: str | None = None,
        dtype: str | None = None,
        quantize: str | None = None,
        traced: bool | None = None,
        pooling: str | None = None,
        normalize: bool | None = None,
        batch_tokens: int = BATCH_TOKENS,
        progress: Progress | None = None,
    ) -> None:
        self._model = model = TextModel(client, path, prefix, device, quantize, batch_tokens)
        _refuse_other_jobs(model, pooling)
        model.open(dtype, classifies=False, traced=traced)
        files = model.sentence_files
        if files.modules is None:
            pooling = pooling or _unlisted_pooling(model)
        modules, width = files.modules or [], model.network.width
        self._head = SentenceHead(model.file, modules, width, model.open_part, pooling)
        self._head.end_with(files.truncate_dim, normalize)
        self.width: int = self._head.width
        self.max_tokens: int | None = model.tokenizer.max_tokens
        self.prompts: dict[str, str] = files.prompts
        self._programs: dict[tuple[int, frozenset[str]], Program] = {}
        skipped = self._skipped_tokens(files.prompt(None, None))
        model.load(progress)
        self.program: Program = self._program(skipped, model.network.inputs)

    def embed(
        self,
        texts: Iterable[str | Sequence[int]],
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        progress: Progress | None = None,
    ) -> NDArray[np.float32]:
        """[texts, width]. Each is a string, which needs the `text` extra, or token ids.

        A prompt goes before each string: by default the folder's default one, if it has any.
        Token ids are taken as they are, with whatever prompt and special tokens they have.
        `progress` is called with the texts done and in all. Without it, long work shows a bar on a
        terminal.
        """
        prompt = checked(self._model.sentence_files.prompt(prompt_name, prompt))
        given = [
            checked(text) if isinstance(text, str) else text for text in listed(texts, "embed")
        ]

        def tokenize(some: Sequence[object]) -> list[Text]:
            strings = [prompt + text for text in some if isinstance(text, str)]
            encoded = iter(self._model.tokenizer.encode(strings))
            ids = iter(_given_ids([text for text in some if not isinstance(text, str)]))
            return [next(encoded if isinstance(text, str) else ids) for text in some]

        program = functools.partial(self._program, self._skipped_tokens(prompt))
        return self._model.run(program, given, tokenize, self.width, progress)

    def _skipped_tokens(self, prompt: str) -> int:
        is_skipped = prompt and not self._head.includes_prompt
        return self._model.tokenizer.prompt_tokens(prompt) if is_skipped else 0

    def _program(self, skipped: int, inputs: Collection[str]) -> Program:
        key = skipped, frozenset(inputs)
        if key not in self._programs:
            p = Program()
            states = self._model.network.states(p, inputs)
            p.output(embeddings=self._head.embeddings(p, states, skipped))
            self._programs[key] = self._model.bind(p)
        return self._programs[key]


def _given_ids(texts: Sequence[object]) -> list[Text]:
    """They are narrowed together: one by one, that would take longer than a GPU takes for them."""
    arrays = [np.asarray(text) for text in texts]
    for text, ids in zip(texts, arrays, strict=True):
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise invalid(f"a text is a string or a list of token ids, not {text!r:.60}")
    if not arrays:
        return []
    wide = np.concatenate(arrays)  # Floats, if the types differ, but exact within i32.
    limits = np.iinfo(np.int32)
    if wide.size and (wide.min() < limits.min or wide.max() > limits.max):
        wrong = (n for ids in arrays for n in ids.tolist() if not limits.min <= n <= limits.max)
        raise invalid(f"{next(wrong)} is not a value of i32")
    narrow, types = wide.astype(np.int32), np.zeros(wide.size, np.int32)
    edges = itertools.pairwise(itertools.accumulate(map(len, arrays), initial=0))
    return [Text(narrow[start:end], types[start:end], False) for start, end in edges]


def _refuse_other_jobs(model: TextModel, pooling: str | None) -> None:
    """A model that was trained to score or to label has states too, but they are no embeddings."""
    files, file, labels = model.sentence_files, model.file, model.labels
    is_bare_classifier = model.is_classifier and not files.is_listed
    if files.kind == "CrossEncoder" or (is_bare_classifier and labels in (1, None)):
        raise invalid(f"{file.path} is a cross-encoder, which scores pairs of texts: use Reranker")
    if files.kind not in (None, "SentenceTransformer"):
        raise unsupported(f"{file.path} is a {files.kind}, which has no single vector for a text")
    if is_bare_classifier and pooling is None:
        raise invalid(
            f"{file.path} is a classifier or a cross-encoder, with {labels} labels: "
            "to pool its states all the same, give pooling="
        )


def _unlisted_pooling(model: TextModel) -> str:
    """The pooling of a folder without a modules.json."""
    if "1_Pooling/config.json" in model.file.documents:
        raise invalid(
            f"{model.file.path} has 1_Pooling/config.json but lacks the modules.json that says "
            "what to apply: restore it, or give pooling="
        )
    is_causal = model.file.document("config.json").get("is_causal", True)
    return "last" if model.architecture.endswith("ForCausalLM") and is_causal else "mean"
