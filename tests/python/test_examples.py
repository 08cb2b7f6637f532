"""The manual's Python and `ballast` commands, and the examples in examples/."""

import json
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest

from ballast import cli
from tiny_models import VOCABULARY, Bert, Decoder

PROJECT = Path(__file__).resolve().parents[2]
PAGES = [
    page.relative_to(PROJECT).as_posix()
    for pattern in ("README.md", "clients/python/README.md", "docs/*.md")
    for page in sorted(PROJECT.glob(pattern))
    if "```python" in page.read_text(encoding="utf-8")
]
# Blocks that need these are tests of their own, so that the rest of the page is not skipped.
OPTIONAL = ("torch", "tritonclient")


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


def blocks_of(page: str, language: str) -> list[str]:
    text = source_of(page).read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def needs(block: str) -> str | None:
    return next((module for module in OPTIONAL if f"import {module}" in block), None)


@pytest.mark.parametrize(
    ("page", "optional"),
    [
        (page, module)
        for page in PAGES
        for module in dict.fromkeys(map(needs, blocks_of(page, "python")))
    ],
)
def test_page_runs_from_top_to_bottom(client, server, models, page, optional):
    if optional:
        pytest.importorskip(optional)
    names = {}
    for block in blocks_of(page, "python"):
        for shown, real in {"127.0.0.1:50051": server.address, **models}.items():
            block = block.replace(f'"{shown}"', repr(real))
        assert "Client()" not in block, "it would reach the default port, not this test's server"
        if needs(block) in (None, optional):
            exec(block, names)
    assert "ballast" in names


def run_command(monkeypatch, *arguments: str) -> str | int | None:
    """Runs the `ballast` command, and returns its exit status or its complaint."""
    monkeypatch.setattr(sys, "argv", ["ballast", *arguments])
    with pytest.raises(SystemExit) as stopped:
        cli.main()
    return stopped.value.code


@pytest.mark.parametrize("page", ["docs/python.md", "docs/models.md"])
def test_commands_run(client, server, models, monkeypatch, capsys, page):
    monkeypatch.setenv("BALLAST_SERVER", server.address)
    commands = re.findall(r"^ballast (.*)", "".join(blocks_of(page, "sh")), re.MULTILINE)
    assert commands
    for command in commands:
        words = shlex.split(command, comments=True)
        assert not run_command(monkeypatch, *(models.get(word, word) for word in words))
        assert capsys.readouterr().out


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
