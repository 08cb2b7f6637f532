"""Real models, against transformers and llama.cpp. These download, so they run only when named:

    pytest tests/python/outside -s

They need torch and transformers, and llama.cpp's programs on the PATH.
"""

import json
import re
import subprocess
import time
from pathlib import Path
from pydoc_data.topics import topics

import gguf
import huggingface_hub
import numpy as np
import pytest
import torch
import transformers

import ballast
from ballast.models import CausalLM, Encoder
from ballast.torch import offload
from checks import EXACT, assert_within
from reference import softmax

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROSE = topics["objects"] + topics["execmodel"]  # From Python's manual.
CONTEXT, CHUNKS = 256, 8
SENTENCES = ["A ship takes on ballast.", "Naïve cafés, 42 of them!", "", PROSE[:700], PROSE]


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def run(*command: object) -> str:
    result = subprocess.run([*map(str, command)], capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stderr
    return result.stdout + result.stderr


def add_vocabulary(writer: gguf.GGUFWriter, name: str) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    definition = json.loads(tokenizer.backend_tokenizer.to_str())
    tokens = tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))
    control = {token["content"] for token in definition["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([3 if token in control else 1 for token in tokens])
    writer.add_token_merges([" ".join(pair) for pair in definition["model"]["merges"]])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)


def write_gguf(model, path: Path, vocabulary: str | None = None) -> Path:
    """Converts a transformers decoder, with the names that the gguf package gives."""
    config = model.config
    writer = gguf.GGUFWriter(path, config.model_type)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    if vocabulary:
        add_vocabulary(writer, vocabulary)
    frequencies = model.model.rotary_emb.inv_freq.numpy()
    pairs = len(frequencies)
    if config.rope_parameters["rope_type"] == "llama3":
        plain = config.rope_parameters["rope_theta"] ** (-np.arange(pairs) / pairs)
        writer.add_tensor("rope_freqs.weight", (plain / frequencies).astype(np.float32))
    names = gguf.get_tensor_name_map(
        gguf.MODEL_ARCH[config.model_type.upper()], config.num_hidden_layers
    )
    for name, parameter in model.named_parameters():
        array = parameter.detach().numpy()
        if config.model_type == "llama" and re.search(r"[qk]_proj", name):
            # A Llama GGUF has each rotary pair in adjacent rows.
            array = array.reshape(-1, 2, pairs, array.shape[-1]).swapaxes(1, 2).reshape(array.shape)
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.fixture(scope="module")
def smol_file(tmp_path_factory) -> Path:
    folder = tmp_path_factory.mktemp("smol")
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    unquantized = write_gguf(model, folder / "f32.gguf", SMOL)
    run("llama-quantize", unquantized, folder / "q4_k_m.gguf", "Q4_K_M")
    unquantized.unlink()
    return folder / "q4_k_m.gguf"


def test_smollm2_answers_a_question(client, smol_file):
    model = CausalLM(client, smol_file)
    question = "What is the capital of France, and what is it known for?"
    prompt = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
    ids = model.tokenizer.encode(prompt)
    assert ids == transformers.AutoTokenizer.from_pretrained(SMOL).encode(prompt)
    tokens, times = zip(*((t, time.perf_counter()) for t in model.generate(ids, 64)), strict=True)
    text = model.tokenizer.decode(tokens)
    print(f"\n{text}\n{(len(tokens) - 1) / (times[-1] - times[0]):.1f} tokens/s")
    assert "Paris" in text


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


LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"rope_parameters": LLAMA_3_ROPE, "tie_word_embeddings": True}),
        ("qwen2", {}),
        ("qwen3", {"head_dim": 48}),
    ],
)
def test_random_decoder_has_transformers_logits(client, tmp_path, family, settings):
    torch.manual_seed(0)
    sizes = {"vocab_size": 200, "hidden_size": 128, "intermediate_size": 192}
    counts = {"num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(family, **sizes, **counts, **settings)
    local = transformers.AutoModelForCausalLM.from_config(config).eval()
    for parameter in local.parameters():  # Biases and norms too, which start as 0 and 1.
        parameter += torch.randn_like(parameter) * 0.1
    tokens = torch.randint(200, (1, 50))
    remote = CausalLM(client, write_gguf(local, tmp_path / "m.gguf"), cache_dtype="f32")
    assert_within(remote.logits(tokens[0].tolist()), local(tokens).logits[0], EXACT)


@pytest.mark.parametrize(
    "name", ["sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilbert-base-uncased"]
)
def test_embeddings_are_transformers(start_server, device, name):
    patterns = ["*.json", "*.txt", "model.safetensors"]
    folder = Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))
    server = start_server(devices=device, weights_root=folder.parents[1])
    with ballast.Client(server.address) as client:
        encoder = Encoder(client, folder)
        ours = torch.from_numpy(encoder.embed(SENTENCES))
    cut = {"padding": True, "truncation": True, "max_length": encoder.max_tokens}
    batch = transformers.AutoTokenizer.from_pretrained(name)(SENTENCES, **cut, return_tensors="pt")
    states = transformers.AutoModel.from_pretrained(name)(**batch).last_hidden_state
    theirs = (states * batch["attention_mask"][..., None]).sum(1)
    lowest = torch.cosine_similarity(ours.double(), theirs.double()).min()
    print(f"\n{name}: lowest cosine 1 - {1 - lowest:.1e}")
    assert lowest >= 0.9999


def test_offloaded_distilbert_has_its_local_logits(client):
    name = "distilbert/distilbert-base-uncased"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    batch = tokenizer("Paris is the [MASK] of France.", return_tensors="pt")
    model = transformers.AutoModelForMaskedLM.from_pretrained(name)
    local = model(**batch).logits
    remote = offload(model, client)(**batch).logits
    assert not any(isinstance(module, torch.nn.Linear) for module in model.modules())
    print(f"\nNMSE {((remote - local) ** 2).sum() / (local**2).sum():.1e}")
    assert_within(remote.numpy(), local, EXACT)
