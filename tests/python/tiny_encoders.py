"""Small random encoders, saved by transformers and sentence-transformers, which then judge ours."""

import json
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
tokenizers = pytest.importorskip("tokenizers")
transformers = pytest.importorskip("transformers")
sentence_transformers = pytest.importorskip("sentence_transformers")

WIDTH, POSITIONS = 32, 40
PROSE = "A ship takes on ballast. Bread rises, query: Naïve CAFÉS 中文 of them!"
TEXTS = [PROSE, "", " a  Ship\n", "Bread [SEP] <pad> <mask> rises </s>", PROSE * 9, "ship rises"]
_SPECIAL = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
_SETTINGS = {
    "deberta-v2": {
        "relative_attention": True,
        "position_buckets": 8,
        "pos_att_type": ["p2c", "c2p"],
        "share_att_key": True,
        "norm_rel_ebd": "layer_norm",
        "position_biased_input": False,
    },
    "gemma3_text": {"num_key_value_heads": 1, "head_dim": 16, "sliding_window": 8},
    "modernbert": {"local_attention": 8, "bos_token_id": 2, "eos_token_id": 3},
    "qwen3": {"num_key_value_heads": 1, "head_dim": 16},
    "t5": {"d_ff": 64, "d_kv": 8},
}


def _tokenizer(model_type: str):
    if model_type == "roberta":
        letters = [*_SPECIAL, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "sh", "Ġa"]
        vocabulary = {piece: number for number, piece in enumerate(letters)}
        return transformers.RobertaTokenizer(vocabulary, [("s", "h"), ("Ġ", "a")])
    pieces = sorted({*PROSE.replace(" ", ""), *"naivecafes", "ship", "Bread"})
    if model_type == "xlm-roberta":
        return transformers.XLMRobertaTokenizer([(p, -1.0) for p in [*_SPECIAL, "▁", *pieces]])
    words = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", *pieces, *(f"##{p}" for p in pieces)]
    kind = transformers.DistilBertTokenizer if model_type == "distilbert" else None
    return (kind or transformers.BertTokenizer)({w: i for i, w in enumerate(words)})


def save_transformer(folder: Path, model_type="bert", auto="AutoModel", **settings) -> Path:
    torch.manual_seed(0)
    tokenizer = _tokenizer(model_type)
    inner = "hidden_dim" if model_type == "distilbert" else "intermediate_size"
    sizes = {"hidden_size": WIDTH, inner: 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    tables = {"vocab_size": len(tokenizer) + 2, "max_position_embeddings": POSITIONS}
    settings = {"pad_token_id": 1} | _SETTINGS.get(model_type, {}) | settings
    config = transformers.AutoConfig.for_model(model_type, **sizes | tables | settings)
    model = getattr(transformers, auto).from_config(config)
    for parameter in model.parameters():  # Biases and norms too, which start as 0 and 1.
        parameter.data += torch.randn_like(parameter) * 0.1
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def save_sentence_transformer(folder: Path, *after, model_type="bert", **settings) -> Path:
    """`after` are the modules that follow the Transformer: by default, mean pooling."""
    modules = sentence_transformers.sentence_transformer.modules
    first = modules.Transformer(str(save_transformer(folder / "plain", model_type)))
    model = sentence_transformers.SentenceTransformer(
        modules=[first, *(after or [modules.Pooling(WIDTH)])], device="cpu", **settings
    )
    model.save(str(folder / "saved"), create_model_card=False)
    return folder / "saved"


def save_as_cross_encoder(source: Path, folder: Path, **settings) -> None:
    """Without a model card, whose examples are run and are longer than these models' positions."""
    model = sentence_transformers.CrossEncoder(str(source), device="cpu", **settings)
    model.save(str(folder), create_model_card=False)


def encode(folder: Path, texts=TEXTS, **options):
    model = sentence_transformers.SentenceTransformer(str(folder), device="cpu")
    return model.encode(texts, **options)


def edit(folder: Path, name: str, **changes) -> Path:
    """Changes the keys of one of a folder's JSON files."""
    path = folder / name
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))
    return folder
