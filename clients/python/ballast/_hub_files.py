"""Chooses, among the files of a Hugging Face repository, those that Ballast reads."""

from __future__ import annotations

import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Collection
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from ballast._errors import invalid

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_MODULES = "modules.json"
_SHARD_NUMBER = re.compile(r"-\d{5}(?=-of-\d{5}\.\w+$)")
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")

# What the server reads beside a model's weights (engine/io/documents.cc), and the model's terms.
_DOCUMENTS = (
    "config.json",
    "generation_config.json",
    "adapter_config.json",
    "preprocessor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.txt",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    "spiece.model",
    "spm.model",
    "sentencepiece*.model",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    _MODULES,
    "config_sentence_transformers.json",
    "sentence_*_config.json",
    "1_Pooling/config.json",
    "LICENSE",
    "LICENSE.txt",
    "LICENSE.md",
)


class Choice(NamedTuple):
    files: list[str]
    entry: str
    """The file by which the model is opened, or "" for its folder."""


def choose(
    name: str, files: Collection[str], wanted: str | None, read: Callable[[str], bytes]
) -> Choice:
    """Of the `files` of the repository `name`. `wanted` is part of a weights file's name."""

    def document(file: str, extract: Callable[[Any], set[str]]) -> set[str]:
        data = read(file)
        try:
            return extract(json.loads(data))
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise invalid(f"{file} of {name} is malformed: {error!r}") from None

    entry = ""
    if wanted is None and _INDEX in files:
        shards = document(_INDEX, lambda index: {*map(str, index["weight_map"].values())})
        for shard in sorted(shards):
            if shard not in files or not shard.endswith(".safetensors"):
                raise invalid(f"{_INDEX} of {name} lists {shard!r}, not a safetensors file there")
        chosen = {_INDEX, *shards}
    elif wanted is None and _WEIGHTS in files:
        chosen = {_WEIGHTS}
    else:
        chosen = _one_model(name, files, wanted)
        entry = min(chosen)
        if entry.endswith(".gguf"):
            return Choice(sorted(chosen), entry)

    chosen.update(file for file in files if any(_matches(file, p) for p in _DOCUMENTS))
    if _MODULES in files:
        folders = document(_MODULES, lambda modules: {str(m.get("path", "")) for m in modules})
        parts = {f"{folder}/{part}" for folder in folders for part in ("config.json", _WEIGHTS)}
        chosen.update(part for part in parts if part in files)
    return Choice(sorted(chosen), entry)


def _matches(file: str, pattern: str) -> bool:
    return posixpath.dirname(file) == posixpath.dirname(pattern) and fnmatchcase(file, pattern)


def _one_model(name: str, files: Collection[str], wanted: str | None) -> set[str]:
    """A GGUF file with the rest of its set, or a safetensors file that is whole."""
    models: defaultdict[str, set[str]] = defaultdict(set)
    for file in sorted(files):
        first = _SHARD_NUMBER.sub("-00001", file)
        is_whole = "/" not in file and not _SHARD_NUMBER.search(file)
        if file.endswith(".gguf") or (file.endswith(".safetensors") and is_whole):
            models[first].add(file)
    if not models:
        has_pickles = any(file.endswith(_PICKLES) for file in files)
        why = ", only pickles, which can run code when they are read" if has_pickles else ""
        raise invalid(f"{name} has no {_WEIGHTS} and no GGUF file{why}")

    text = (wanted or "").lower()
    found = [first for first, parts in models.items() if any(text in p.lower() for p in parts)]
    # "q6_k" means "m-Q6_K.gguf", not "m-Q6_K_L.gguf". An mmproj file is a model's image encoder.
    found = [first for first in found if "mmproj" not in first.lower()] or found
    word = re.compile(rf"(^|[-_./]){re.escape(text)}((-00001-of-\d+)?\.[a-z]+)?$")
    found = [first for first in found if text and word.search(first.lower())] or found
    if len(found) != 1:
        how = f"has {len(found)} models" + (f" with {wanted!r} in their names" if wanted else "")
        raise invalid(f"{name} {how}. Choose one with --file: {', '.join(found or models)}")
    return models[found[0]]
