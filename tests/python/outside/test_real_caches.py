"""What a Q8_0 cache costs a real model. This downloads, and runs only when named:

pytest tests/python/outside/test_real_caches.py -s
"""

from pathlib import Path
from pydoc_data.topics import topics

import huggingface_hub
import numpy as np

import ballast
from ballast.models import CausalLM

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROSE = topics["objects"] + topics["execmodel"]  # From Python's manual.
TOKENS = 2048


def test_eight_bits_barely_change_the_predictions(start_server, device):
    folder = huggingface_hub.snapshot_download(SMOL, allow_patterns=["*.json", "*.safetensors"])
    client = ballast.Client(
        start_server(devices=device, weights_root=Path(folder).parents[1]).address
    )
    logs, perplexities = {}, {}
    for cache_dtype in ("f16", "q8_0"):
        model = CausalLM(client, folder, dtype="f32", cache_dtype=cache_dtype)
        *read, _ = text = model.tokenizer.encode(PROSE)[: TOKENS + 1]
        logits = model.logits(read)
        logits -= logits.max(-1, keepdims=True)
        logs[cache_dtype] = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
        perplexities[cache_dtype] = np.exp(-logs[cache_dtype][np.arange(TOKENS), text[1:]].mean())
    client.close()
    wide, narrow = logs.values()
    divergence = (np.exp(wide) * (wide - narrow)).sum(-1).mean()
    agreement = np.mean(wide.argmax(-1) == narrow.argmax(-1))
    print(f"{perplexities}, KL divergence {divergence:.2g}, same first choice {agreement:.1%}")
    assert abs(perplexities["q8_0"] / perplexities["f16"] - 1) < 0.01
    assert 0 < divergence < 0.005
