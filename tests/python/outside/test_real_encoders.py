"""Published encoders against sentence-transformers. These download, so they run only when named."""

from pathlib import Path
from pydoc_data.topics import topics

import huggingface_hub
import numpy as np
import pytest
import sentence_transformers
import torch
import transformers

import ballast
from ballast.models import Encoder, Reranker
from ballast.torch import LeftLocalWarning, offload
from checks import EXACT, assert_within

TEXTS = [
    "A ship takes on ballast.",
    " Naïve CAFÉS, 42 of 中文 [SEP] <mask> <pad>!\n",
    "",
    topics["objects"][:2500],  # From Python's manual.
]


@pytest.fixture
def client(start_server, device, default_flags):
    roots = f"{huggingface_hub.constants.HF_HUB_CACHE},{default_flags['weights_root']}"
    with ballast.Client(start_server(devices=device, weights_root=roots).address) as connected:
        yield connected


def download(name: str) -> Path:
    wanted, others = ["*.json", "*.txt", "model.safetensors"], ["onnx/*", "openvino/*", "coreml/*"]
    folder = huggingface_hub.snapshot_download(name, allow_patterns=wanted, ignore_patterns=others)
    return Path(folder)


def assert_matches(name: str, got: np.ndarray, want: np.ndarray) -> None:
    print(f"\n{name}: NMSE {np.sum((got - want) ** 2) / np.sum(want**2):.1e}")
    assert_within(got, want, EXACT)


@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "sentence-transformers/all-mpnet-base-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        "intfloat/e5-small-v2",
        "google-bert/bert-base-cased",
        "distilbert/distilbert-base-uncased",
        "FacebookAI/roberta-base",
        "google-t5/t5-small",
    ],
)
def test_embeddings_as_published_and_saved_again(client, tmp_path, name):
    theirs = sentence_transformers.SentenceTransformer(str(download(name)), device="cpu")
    want = theirs.encode(TEXTS, batch_size=1)
    theirs.save(str(tmp_path), create_model_card=False)
    for folder in (download(name), tmp_path):
        assert_matches(name, Encoder(client, folder).embed(TEXTS), want)


@pytest.mark.parametrize("traced", [False, True])
def test_scores_as_published_and_saved_again(client, tmp_path, traced):
    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "What keeps a ship steady?"
    theirs = sentence_transformers.CrossEncoder(str(download(name)), device="cpu")
    want = theirs.predict([(query, text) for text in TEXTS], batch_size=1)
    theirs.save(str(tmp_path), create_model_card=False)
    for folder in (download(name), tmp_path):
        assert_matches(name, Reranker(client, folder, traced=traced).score(query, TEXTS), want)


@torch.no_grad()
def test_offloaded_distilbert_has_its_local_logits(client):
    folder = download("distilbert/distilbert-base-uncased")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    batch = tokenizer("Paris is the [MASK] of France.", return_tensors="pt")
    model = transformers.AutoModelForMaskedLM.from_pretrained(folder)
    local = model(**batch).logits
    with pytest.warns(LeftLocalWarning, match=r"vocab_projector \(tied"):
        offload(model, client)
    assert_matches("offload", model(**batch).logits.numpy(), local.numpy())
