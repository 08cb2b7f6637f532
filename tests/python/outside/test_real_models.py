"""Real language models, against transformers and llama.cpp. These run only when named:

    pytest tests/python/outside/test_real_models.py -s

They download, and need torch and transformers, and llama.cpp's programs on the PATH.
"""

import json
import re
import subprocess
from pathlib import Path
from pydoc_data.topics import topics

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers

import ballast
from ballast.models import CausalLM
from checks import assert_within
from reference import softmax
from transformers_models import DECODERS, MIXTURES, VOCABULARY, random_decoder, write_gguf

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROSE = topics["objects"] + topics["execmodel"]  # From Python's manual.
CONTEXT, CHUNKS = 256, 8
CONVERSATIONS = [
    [{"role": "user", "content": "What is the capital of France?"}],
    [
        {"role": "system", "content": "Answer briefly."},
        {"role": "user", "content": "My café has 12 tables."},
        {"role": "assistant", "content": "That sounds cosy!"},
        {"role": "user", "content": " How many\n\nhas it? 🙂"},
    ],
]


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def run(*command: object) -> str:
    result = subprocess.run([*map(str, command)], capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stderr
    return result.stdout + result.stderr


def in_gguf(**keys) -> dict:
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


@pytest.fixture(scope="module")
def smol_folder() -> Path:
    patterns = ["*.json", "*.txt", "model.safetensors"]
    return Path(huggingface_hub.snapshot_download(SMOL, allow_patterns=patterns))


@pytest.fixture(scope="module")
def smol(smol_folder):
    """Its model, in F32, and its tokenizer."""
    model = transformers.AutoModelForCausalLM.from_pretrained(smol_folder, dtype=torch.float32)
    return model, transformers.AutoTokenizer.from_pretrained(smol_folder)


@pytest.fixture(scope="module")
def smol_file(tmp_path_factory, smol) -> Path:
    model, tokenizer = smol
    definition = json.loads(tokenizer.backend_tokenizer.to_str())
    tokens = tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))
    control = {token["content"] for token in definition["added_tokens"]}
    vocabulary = {"tokenizer.chat_template": tokenizer.chat_template} | in_gguf(
        model="gpt2",
        pre="smollm",
        tokens=tokens,
        token_type=[np.int32(3 if token in control else 1) for token in tokens],
        merges=[" ".join(pair) for pair in definition["model"]["merges"]],
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        add_bos_token=False,
    )
    folder = tmp_path_factory.mktemp("smol")
    unquantized = write_gguf(model, folder / "f32.gguf", vocabulary)
    run("llama-quantize", unquantized, folder / "q4_k_m.gguf", "Q4_K_M")
    unquantized.unlink()
    return folder / "q4_k_m.gguf"


def test_smollm2_chats_from_its_folder_as_in_transformers(start_server, device, smol_folder, smol):
    local, tokenizer = smol
    server = start_server(devices=device, weights_root=smol_folder.parents[1])
    with ballast.Client(server.address) as client:
        model = CausalLM(client, smol_folder, dtype="f32", traced=False)
        for messages in CONVERSATIONS:
            prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)[
                "input_ids"
            ]
            assert model.chat_prompt(messages) == prompt
            whole = local.generate(torch.tensor([prompt]), max_new_tokens=32, do_sample=False)[0]
            reply = model.chat(messages, max_tokens=32)
            assert "".join(reply) == tokenizer.decode(
                whole[len(prompt) :], skip_special_tokens=True
            )
            assert (reply.reason == "end_token") == (whole[-1] == tokenizer.eos_token_id)
            print(f"\n{reply.text!r}, {reply.reason}")


def test_smollm2_answers_a_question_from_a_quantized_file(client, smol_file, smol):
    model = CausalLM(client, smol_file)
    for messages in CONVERSATIONS:
        prompt = smol[1].apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert model.chat_prompt(messages) == prompt
    assert "Paris" in "".join(model.chat(CONVERSATIONS[0], 64))


def test_smollm2_has_llama_cpps_perplexity(client, smol_file, tmp_path):
    (text_file := tmp_path / "prose.txt").write_text(PROSE.strip())
    shared = ["-m", smol_file, "-f", text_file, "--no-escape"]
    model = CausalLM(client, smol_file)
    ids = model.tokenizer.encode(PROSE.strip())
    listing = run("llama-tokenize", *shared, "--ids", "--log-disable")
    assert ids == json.loads(re.search(r"\[[\d, ]+\]", listing)[0])

    log = run("llama-perplexity", *shared, "-c", CONTEXT, "-b", CONTEXT, "--chunks", CHUNKS)
    theirs = float(re.search(r"PPL = ([\d.]+)", log)[1])
    surprises = []
    for chunk in np.reshape(ids[: CHUNKS * CONTEXT], (CHUNKS, CONTEXT)):
        # As llama.cpp does, score what each chunk's second half predicts.
        chances = softmax(model.logits(chunk)[CONTEXT // 2 : -1].astype(np.float64))
        surprises += [*-np.log(chances[range(len(chances)), chunk[CONTEXT // 2 + 1 :]])]
    ours = np.exp(np.mean(surprises))
    print(f"\nperplexity {ours:.4f}, and llama.cpp's {theirs:.4f}, of {len(surprises)} tokens")
    assert ours == pytest.approx(theirs, rel=0.01)


@pytest.mark.parametrize("name", DECODERS | MIXTURES)
def test_random_decoder_has_llama_cpps_logits(client, tmp_path, name):
    characters = ["▁", "<0x0A>", *map(chr, range(33, 28 + VOCABULARY))]
    vocabulary = in_gguf(model="llama", tokens=["<unk>", "<s>", "</s>", *characters])
    path = write_gguf(random_decoder(name), tmp_path / "m.gguf", vocabulary)
    text = "A ship takes on ballast, and then it sails upright."
    exact = ["-ctk", "f32", "-ctv", "f32", "-fa", "off"]
    saving = ["--save-logits", "--logits-output-dir", tmp_path]
    run("llama-debug", "-m", path, "-p", text, "-c", 256, *exact, *saving)
    theirs = np.fromfile(tmp_path / "llamacpp-m.bin", np.float32)
    model = CausalLM(client, path, cache_dtype="f32")
    ours = model.logits(model.tokenizer.encode(text))[-1]
    print(f"\n{name}: NMSE {((ours - theirs) ** 2).sum() / (theirs**2).sum():.1e}")
    assert_within(ours, theirs, 1e-4 if "gemma" in name else 1e-6)  # Its GELU is a table of F16.
