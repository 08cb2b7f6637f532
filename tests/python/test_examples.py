"""The manual's Python and `ballast` commands, examples/, and the usual slips in following them."""

import ast
import io
import json
import re
import runpy
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest

import ballast
from ballast import cli
from ballast.cli import _top
from checks import fails
from tiny_adapters import Lora
from tiny_models import VOCABULARY, Bert, Decoder, gguf_vocabulary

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
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    chat = documents | {"chat_template.jinja": template}
    folder = str(Decoder("qwen3").write_folder(tmp_path / "chat", chat))
    return {
        "Qwen/Qwen3-0.6B": folder,
        "HuggingFaceTB/SmolLM2-135M-Instruct": folder,
        "model.gguf": str(Decoder(metadata=vocabulary).write(tmp_path / "model.gguf")),
        "lora-folder": str(Lora(Decoder()).write_folder(tmp_path / "lora")),
        "base.gguf": str(Decoder().write(tmp_path / "base.gguf")),
        "tuned.gguf": str(Decoder(metadata=vocabulary).write(tmp_path / "tuned.gguf")),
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
        monkeypatch.setattr(sys, "stdin", io.StringIO("Hi\n"))
        words = shlex.split(command, comments=True)
        assert not run_command(monkeypatch, *(models.get(word, word) for word in words))
        assert capsys.readouterr().out


@pytest.mark.parametrize(
    ("example", "model", "printed"),
    [
        ("mlp.py", None, "(8, 256)"),
        ("story.py", "model.gguf", "Suddenly,"),
        ("steering.py", "model.gguf", "first token by layer"),
        ("beam_search.py", "model.gguf", "The capital of France is"),
        ("search.py", "all-MiniLM-L6-v2", "1.00 Water"),
    ],
)
def test_example_runs(client, server, models, monkeypatch, capsys, example, model, printed):
    monkeypatch.setattr(sys, "argv", [example, *([models[model]] if model else []), server.address])
    runpy.run_path(str(source_of(f"examples/{example}")))
    assert printed in capsys.readouterr().out


def test_constrained_json_fits_its_schema(client, server, tmp_path, monkeypatch, capsys):
    pytest.importorskip("llguidance")
    pytest.importorskip("tokenizers")
    letters = ["▁", *map(chr, range(33, 31 + VOCABULARY)), "</s>"]
    vocabulary = gguf_vocabulary(letters, ["</s>"], eos_token_id=VOCABULARY - 1)
    path = Decoder(metadata=vocabulary).write(tmp_path / "m.gguf")
    monkeypatch.setattr(sys, "argv", ["constrained_json.py", str(path), server.address])
    runpy.run_path(str(source_of("examples/constrained_json.py")))
    ship = ast.literal_eval(capsys.readouterr().out)
    assert list(ship) == ["name", "masts", "rig"]
    assert ship["masts"] in range(1, 8)
    assert ship["rig"] in ("sloop", "ketch", "barque")


def test_a_slip_in_a_call_is_explained(client):
    weight = client.upload("w", x := np.ones((2, 2), np.float32))
    for call in (client.read, client.pin, lambda given: client.linear(x, given)):
        with fails("INVALID_ARGUMENT", "use its .name"):
            call(weight)
    with fails("INVALID_ARGUMENT", "an argument of its own"):
        client.delete(["w"])
    p = ballast.Program()
    p.output(y=p.input("x", "f32", x.shape).relu())
    with fails("INVALID_ARGUMENT", "a dict of ['x']"):
        client.run(p, x)


def test_a_slip_in_an_address_is_explained(start_server, monkeypatch, tmp_path):
    server = start_server()
    monkeypatch.setenv("BALLAST_SERVER", server.address)
    for target in ("", f"http://{server.address}"):
        assert "is not HOST:PORT" in run_command(monkeypatch, "status", "--server", target)
    top = ["top", "--once", "--interval=0.05", "--metrics"]
    assert not run_command(monkeypatch, *top, f"http://{server.metrics_address}/metrics")
    assert "gRPC port" in run_command(monkeypatch, *top, server.address)

    with (
        ballast.Client(server.address, tls=True, retry_for=0) as client,
        fails("UNAVAILABLE", "TLS"),
    ):
        client.info()
    server.stop()
    for target in (server.address, f"unix:{tmp_path}/s"):
        with ballast.Client(target, retry_for=0) as client, fails("UNAVAILABLE", target, "running"):
            client.info()


def test_top_keeps_a_kernel_that_an_interval_did_not_time(start_server):
    server = start_server()
    views = _top._watch(server.metrics_address, 0.01)
    assert next(views).kernels == []
    with ballast.Client(server.address) as client:
        client.softmax(np.ones(4, np.float32))
        assert [(kernel.op, kernel.samples) for kernel in next(views).kernels] == [("softmax", 1)]
        client.argmax(np.ones(4, np.float32))
        assert {kernel.op for kernel in next(views).kernels} == {"softmax", "argmax"}
