"""Small random models of transformers through `ballast.torch.compile`, at untraced sizes."""

import pytest

from compiled import assert_same, stirred, torch

transformers = pytest.importorskip("transformers")
compile = pytest.importorskip("ballast.torch").compile

BATCH = torch.export.Dim("batch")
VOCABULARY, IMAGE = 100, 16
LAYERS = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
TEXT = LAYERS | {"vocab_size": VOCABULARY, "pad_token_id": 1}
VISION = LAYERS | {"image_size": IMAGE, "patch_size": 4}
T5 = {"vocab_size": VOCABULARY, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2}
WHISPER = {"d_model": 48, "encoder_ffn_dim": 48, "encoder_layers": 2, "max_source_positions": 10}


def text(batch, length):
    mask = torch.arange(length) < length - 2 * torch.arange(batch)[:, None]
    ids = torch.randint(2, VOCABULARY, (batch, length))
    return {"input_ids": ids.where(mask, 1), "attention_mask": mask.long()}


def images(batch, _):
    return {"pixel_values": torch.randn(batch, 3, IMAGE, IMAGE)}


def images_of_any_size(batch, length):
    return {"pixel_values": torch.randn(batch, 3, 32 + length, 40 + 2 * length)}


def sound(batch, _):
    return {"input_features": torch.randn(batch, 80, 20)}


def captioned(batch, length):
    return text(batch, length) | images(batch, length)


MODELS = {
    "bert": ("BertModel", TEXT, text),
    "mpnet": ("MPNetModel", TEXT, text),
    "modernbert": ("ModernBertModel", TEXT | {"local_attention": 8}, text),
    "t5": ("T5EncoderModel", T5, text),
    "llama": ("LlamaForCausalLM", TEXT | {"num_key_value_heads": 2, "use_cache": False}, text),
    "vit": ("ViTForImageClassification", VISION, images),
    "clip": (
        "CLIPModel",
        {"text_config": TEXT | {"eos_token_id": 2}, "vision_config": VISION},
        captioned,
    ),
    "resnet": (
        "ResNetForImageClassification",
        {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 2]},
        images_of_any_size,
    ),
    "whisper": ("WhisperModel", WHISPER | {"decoder_layers": 0}, sound),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_matches_itself(client, name):
    torch.manual_seed(0)
    kind, settings, inputs = MODELS[name]
    kind = getattr(transformers, kind)
    model = stirred(kind(kind.config_class(**settings)))
    model = model.encoder if name == "whisper" else model
    example, other = inputs(2, 7), inputs(3, 8)
    axes = {
        key: [
            None if n == m else BATCH if axis == 0 else torch.export.Dim.DYNAMIC
            for axis, (n, m) in enumerate(zip(x.shape, other[key].shape, strict=True))
        ]
        for key, x in example.items()
    }
    remote = compile(model, client, example, axes)
    for given in (inputs(1, 4), inputs(3, 41)):
        assert_same(remote(**given), model(**given))
