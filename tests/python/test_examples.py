"""The manual's Python examples, and those in examples/."""

import json
import re
import runpy
import sys
from pathlib import Path

import pytest

from tiny_models import VOCABULARY, Bert, Decoder

PROJECT = Path(__file__).resolve().parents[2]
PAGES = [
    "README.md",
    "clients/python/README.md",
    "docs/python.md",
    "docs/programs.md",
    "docs/models.md",
]


@pytest.fixture
def models(tmp_path) -> dict[str, str]:
    """Small stand-ins for the models that examples name."""
    tokenizers = pytest.importorskip("tokenizers")
    letters = ["▁", *map(chr, range(33, 32 + VOCABULARY))]
    vocabulary = {"tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": letters}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, "?"))
    documents = {"tokenizer.json": json.loads(words.to_str())}
    return {
        "model.gguf": str(Decoder(metadata=vocabulary).write(tmp_path / "model.gguf")),
        "all-MiniLM-L6-v2": str(Bert().write(tmp_path / "encoder", documents=documents)),
    }


def source_of(name: str) -> Path:
    if not (PROJECT / name).exists():
        pytest.skip(f"{name} is not beside the tests")
    return PROJECT / name


@pytest.mark.parametrize("page", PAGES)
def test_page_runs_from_top_to_bottom(client, server, models, page):
    text = source_of(page).read_text(encoding="utf-8")
    for shown, real in {"127.0.0.1:50051": server.address, **models}.items():
        text = text.replace(f'"{shown}"', repr(real))
    blocks = re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    assert blocks
    names = {}
    for block in blocks:
        if "import torch" in block:
            pytest.importorskip("torch")
        exec(block, names)


@pytest.mark.parametrize(
    ("example", "model", "printed"),
    [
        ("mlp.py", None, "(8, 256)"),
        ("story.py", "model.gguf", "Suddenly,"),
        ("search.py", "all-MiniLM-L6-v2", "1.00 Water"),
    ],
)
def test_example_runs(client, server, models, monkeypatch, capsys, example, model, printed):
    monkeypatch.setattr(sys, "argv", [example, *([models[model]] if model else []), server.address])
    runpy.run_path(str(source_of(f"examples/{example}")))
    assert printed in capsys.readouterr().out
