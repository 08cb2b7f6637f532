"""Tries every architecture of transformers, small and random, against transformers itself.

python tests/python/architectures.py KIND [MODEL_TYPE...]

It prints a line for each, and the counts. It fails if any gives a wrong result or crashes, or if
too few run of those without recurrent layers. BALLASTD names the server's binary.
"""

import argparse
import collections
import json
import os
import re
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import transformers
from transformers.models.auto import modeling_auto

import ballast
from ballast._launch import Server
from ballast.models import CausalLM, Encoder
from tiny_architectures import VOCABULARY, tiny_model

STEPS = [1, 12, 13, 14, 27, 28]  # Where a causal model's text is cut.
# What marks a group among the names of a model's classes or of its config's fields.
GROUPS = {
    "recurrent": "[Mm]amba|Rwkv|LSTM|Recurrent|DeltaNet|DeltaAtt|Lightning|LinearAtt",
    "mixture": "[Ee]xpert|Mo[eE]",
    "dense": "",
}


class Kind(NamedTuple):
    model_types: list[str]
    build: Callable  # From a model's type to the model.
    check: Callable  # From a client, the saved folder and the model to the NMSE.
    bound: float
    least_shares: dict[str, float]  # That must run, by group.


def nmse(got, want) -> float:
    """That of the worst row."""
    want = np.asarray(want, np.float64)
    assert got.shape == want.shape, f"the shape is {got.shape}, not {want.shape}"
    return float(np.max(np.sum((got - want) ** 2, -1) / np.sum(want**2, -1)))


def build_encoder(model_type: str):
    is_listed = model_type in modeling_auto.MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES
    settings = {"is_encoder_decoder": False} if model_type == "t5gemma" else {}
    auto_class = "AutoModelForTextEncoding" if is_listed else "AutoModel"
    return tiny_model(model_type, auto_class, **settings)


def check_encoder(client: ballast.Client, folder: Path, model) -> float:
    """Texts together and alone, by their first, last and mean states."""
    modules = [{"type": f"sentence_transformers.models.{x}"} for x in ("Transformer", "Pooling")]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    pooling = {"pooling_mode": ["cls", "lasttoken", "mean"]}
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    encoder = Encoder(client, folder)

    rng = np.random.default_rng(0)
    texts = [rng.integers(8, VOCABULARY - 8, length) for length in (5, 11, 37, 11, 1)]
    states = [model(input_ids=torch.tensor(text[None]))[0][0] for text in texts]
    want = [torch.cat([each[0], each[-1], each.mean(0)]).numpy() for each in states]
    return max(nmse(encoder.embed(texts), want), nmse(encoder.embed(texts[1:2]), want[1:2]))


def build_causal(model_type: str):
    """BERT and its kin are causal only if told. Only the eager attention has every setting."""
    is_told = hasattr(transformers.CONFIG_MAPPING[model_type](), "is_decoder")
    settings = {"is_decoder": True} if is_told else {}
    return tiny_model(model_type, "AutoModelForCausalLM", attn_implementation="eager", **settings)


def check_causal(client: ballast.Client, folder: Path, model, cache_dtype="f32") -> float:
    """A text at once, and a longer one in steps through its cache."""
    traced = CausalLM(client, folder, traced=True, cache_dtype=cache_dtype)
    short, long = (np.random.default_rng(n).integers(8, VOCABULARY - 8, n) for n in (5, 29))
    with traced.workspace() as context:
        steps = [traced.logits(part, workspace=context) for part in np.split(long, STEPS)]
    return max(
        nmse(got, model(input_ids=torch.tensor(text[None]), use_cache=False).logits[0].detach())
        for text, got in ((short, traced.logits(short)), (long, np.concatenate(steps)))
    )


ENCODERS = {
    *modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    *modeling_auto.MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES,
}
CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
KINDS = {
    "encoders": Kind(sorted(ENCODERS), build_encoder, check_encoder, 1e-6, {"dense": 0.7}),
    "causal": Kind(
        sorted(CAUSAL), build_causal, check_causal, 1e-6, {"dense": 0.7, "mixture": 0.5}
    ),
}


def group_of(names) -> str:
    joined = " ".join(names)
    return next(group for group, marks in GROUPS.items() if re.search(marks, joined))


def attempt(client: ballast.Client, kind: Kind, model_type: str, root: str) -> tuple[str, str, str]:
    """The verdict, the model's group, and what there is to say."""
    folder = Path(root, model_type)
    try:
        model = kind.build(model_type)
        model.save_pretrained(folder)
    except Exception as error:
        fields = dir(transformers.CONFIG_MAPPING[model_type])
        telling = [name for name in fields if re.match(r"n(um)?_\w*experts$|mamba_", name)]
        return "unbuilt", group_of(telling), repr(error)
    group = group_of(type(x).__name__ for x in model.modules())
    try:
        with torch.no_grad():
            error = kind.check(client, folder, model)
    except ballast.Error as error:
        return "refused", group, error.message.replace(str(folder), "FOLDER")
    except Exception as error:
        return "CRASHED", group, repr(error)
    finally:
        client.delete(prefix="")
    return "runs" if error <= kind.bound else "WRONG", group, f"NMSE {error:.1e}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("kind", choices=KINDS)
    parser.add_argument("model_types", nargs="*", help="by default all")
    parser.add_argument("--device", default="cpu:0")
    parser.add_argument("--width", type=int, default=240, help="where a line is cut off")
    arguments = parser.parse_args()
    kind = KINDS[arguments.kind]
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    counts = {group: collections.Counter() for group in GROUPS}
    binary = os.environ.get("BALLASTD", Path(__file__).parents[2] / "build/bin/ballastd")
    with (
        tempfile.TemporaryDirectory() as root,
        Server(binary, devices=arguments.device, weights_root=root) as server,
        ballast.Client(server.address, timeout=120, retry_for=0) as client,
    ):
        os.environ["BALLAST_CACHE_DIR"] = root
        for model_type in arguments.model_types or kind.model_types:
            verdict, group, said = attempt(client, kind, model_type, root)
            counts[group][verdict] += 1
            line = f"{model_type:28} {group:9} {verdict:8} {' '.join(said.split())}"
            print(line[: arguments.width], flush=True)

    has_failed = False
    for group, count in counts.items():
        share = count["runs"] / max(count.total(), 1)
        print(f"{group}: {dict(count)}, so {share:.0%} run")
        has_failed |= any(verdict.isupper() for verdict in count)
        has_failed |= share < kind.least_shares.get(group, 0) and not arguments.model_types
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
