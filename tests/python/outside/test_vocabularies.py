"""llama.cpp's tokenizer vectors, and its chat templates against transformers.

BALLAST_TEST_VOCABULARIES=llama.cpp/models pytest tests/python/outside/test_vocabularies.py
"""

import os
from pathlib import Path

import pytest

import ballast
from ballast.models import CausalLM, Tokenizer
from checks import fails
from tiny_models import Decoder

if "BALLAST_TEST_VOCABULARIES" not in os.environ:
    pytest.skip("BALLAST_TEST_VOCABULARIES is not set", allow_module_level=True)

FOLDER = Path(os.environ["BALLAST_TEST_VOCABULARIES"]).resolve()
NAMES = sorted(
    path.name.removeprefix("ggml-vocab-").removesuffix(".gguf.inp")
    for path in FOLDER.glob("ggml-vocab-*.gguf.inp")
)
SEPARATOR = "\n__ggml_vocab_test__\n"
FAMILIES = ("Llama-3", "Mistral-Nemo", "Qwen2.5", "Qwen3-0.6B", "gemma-2", "Phi-3", "R1-Distill")
TEMPLATES = sorted(p.name for family in FAMILIES for p in FOLDER.glob(f"templates/*{family}*"))


@pytest.mark.parametrize("name", NAMES)
def test_vocabulary_gives_llama_cpps_tokens(start_server, name):
    path = FOLDER / f"ggml-vocab-{name}.gguf"
    with ballast.Client(start_server(weights_root=FOLDER).address) as client:
        metadata = client.load(path, validate_only=True).metadata
    if name == "bert-bge":  # No causal model has it.
        with fails("UNIMPLEMENTED", "bert"):
            Tokenizer(metadata)
        return
    tokenizer = Tokenizer(metadata)
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    lines = Path(f"{path}.out").read_text().splitlines()
    for text, line in zip(texts, lines, strict=True):
        tokens = [int(word) for word in line.split()]
        assert tokenizer.encode(text, start=False) == tokens, text
        assert tokenizer.decode(tokens) in (text, f" {text}")


@pytest.fixture(scope="module")
def gpt_2():
    return pytest.importorskip("transformers").AutoTokenizer.from_pretrained(
        "openai-community/gpt2"
    )


@pytest.mark.parametrize("name", TEMPLATES)
def test_template_gives_the_prompt_that_transformers_does(client, tmp_path, gpt_2, name):
    gpt_2.chat_template = (FOLDER / "templates" / name).read_text(encoding="utf-8")
    gpt_2.save_pretrained(tmp_path)
    model = CausalLM(client, Decoder().write_folder(tmp_path))
    messages = [
        {"role": "user", "content": " Is 1 < 2? <"},
        {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nYes, naïvely."},
        {"role": "user", "content": "Why?\n"},
    ]
    parameters = {"type": "object", "properties": {"x": {"type": "string", "description": "<é>"}}}
    function = {"name": "f", "description": "Finds.", "parameters": parameters}
    variables = {"tools": [{"type": "function", "function": function}], "enable_thinking": False}
    want = gpt_2.apply_chat_template(messages, add_generation_prompt=True, **variables)
    assert model.chat_prompt(messages, variables=variables) == want["input_ids"]
