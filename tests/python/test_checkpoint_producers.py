"""Quantized folders that their producers' code wrote, against transformers on the same values."""

import importlib.util
import json
import sys
import types
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from safetensors.torch import load_file, save_file  # noqa: E402

import transformers_models as models  # noqa: E402
from ballast.models import CausalLM  # noqa: E402
from checkpoints import SCHEMES, draw_mxfp4  # noqa: E402
from checks import LINEAR, assert_within  # noqa: E402
from tiny_architectures import tiny_model  # noqa: E402
from tiny_models import logits_by_steps  # noqa: E402

TEXT = list(range(10, 40))
GROUP = 32


def check(client, folder: Path, model, *formats: str, ways=(False, True)) -> None:
    """Built in and traced, and with nothing decoded on the way."""
    want = model(torch.tensor([TEXT]), use_cache=False).logits[0].detach().numpy()
    for traced in ways:
        remote = CausalLM(client, folder, cache_dtype="f32", traced=traced)
        assert_within(logits_by_steps(remote, TEXT), want, LINEAR)
    assert {w.dtype for w in client.weights()} - {"f32", "f16", "i32"} == set(formats)


def rewrite(folder: Path, change, quantization: dict) -> None:
    """`change` turns a name and its tensor into those that take their place."""
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        tensors |= change(name, tensor.clone())
    save_file(
        {k: v.contiguous() for k, v in tensors.items()},
        folder / "model.safetensors",
        {"format": "pt"},
    )
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))


def through(model, folder: Path, quantize, quantization: dict):
    """Quantizes each projection of `model` into `folder`. Returns a model with the rounded values.

    `quantize` gives a matrix's tensors by the ends of their names, and what they stand for.
    """
    values = {}

    def change(name, tensor):
        if not name.endswith("_proj.weight"):
            return {name: tensor}
        parts, values[name] = quantize(tensor)
        return {name.removesuffix("weight") + end: part for end, part in parts.items()}

    for each in (folder / "rounded", folder):
        model.save_pretrained(each)
    rewrite(folder, change, quantization)
    rewrite(folder / "rounded", lambda name, x: {name: values.get(name, x).float()}, None)
    return transformers.AutoModelForCausalLM.from_pretrained(folder / "rounded")


def submodule(name: str, monkeypatch):
    """Imports it without its packages' own code, which needs an older transformers."""
    root, *parts, _ = name.split(".")
    if (spec := importlib.util.find_spec(root)) is None:
        pytest.skip(f"{root} is not installed")
    for count in range(len(parts) + 1):
        package = types.ModuleType(".".join([root, *parts[:count]]))
        package.__path__ = [str(Path(spec.origin).parent.joinpath(*parts[:count]))]
        monkeypatch.setitem(sys.modules, package.__name__, package)
    return importlib.import_module(name)


def rounded(matrix, groups, bits: int, least_zero: int = 1):
    """A Linear that its scales and zeros [n, groups] represent exactly, and those."""
    shape, middle = (len(matrix), int(groups.max()) + 1), 1 << (bits - 1)
    scales = ((0.5 + torch.rand(shape)) * 0.3 / middle).half().float()
    zeros = torch.randint(least_zero, 2 * middle, shape).float()
    codes = (matrix / scales[:, groups] + zeros[:, groups]).round().clamp(0, 2 * middle - 1)
    linear = torch.nn.Linear(*matrix.shape[::-1], bias=False).requires_grad_(False)
    linear.weight.copy_((codes - zeros[:, groups]) * scales[:, groups])
    return linear, scales, zeros


@pytest.mark.parametrize(
    "preset", ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "W8A8", "W8A16", "W4A16", "W4A16_ASYM"]
)
def test_compressed_tensors(client, tmp_path, preset):
    ct = pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization import lifecycle, utils

    sizes = {"intermediate_size": 256, "head_dim": 32, "num_hidden_layers": 1}
    model, reference = (models.random_decoder("qwen3", **sizes) for _ in range(2))
    ignored = ["lm_head", "re:.*k_proj"]
    config = ct.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=ignored)
    ct.quantization.apply_quantization_config(model, config)
    for name, module in model.named_modules():
        if hasattr(module, "weight_scale"):
            weights, scale = module.quantization_scheme.weights, module.weight_scale
            peak = module.weight.abs().max() * (0.7 + 0.3 * torch.rand(scale.shape))
            scales, zeros = utils.calculate_qparams(
                -peak * (0.6 + 0.4 * torch.rand(scale.shape)), peak, weights
            )
            scale.copy_(scales)
            if hasattr(module, "weight_zero_point"):
                module.weight_zero_point.copy_(zeros)
            values = lifecycle.fake_quantize(module.weight, scales, zeros, weights)
            reference.get_submodule(name).weight.copy_(values)
    compressor = ct.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    check(
        client, tmp_path, reference, {"FP": "fp8", "W8": "int8", "W4": "int4"}[preset[:2]] + "_g128"
    )
    assert [w.dtype for w in client.weights() if "k_proj" in w.name] == ["f32"]


@pytest.mark.parametrize("kind", ["qwen3", "qwen3-moe"])
def test_autoawq(client, tmp_path, monkeypatch, kind):
    gemm = submodule("awq.modules.linear.gemm", monkeypatch)

    def quantize(matrix):
        linear, scales, zeros = rounded(matrix, torch.arange(matrix.shape[1]) // GROUP, 4)
        packed = gemm.WQLinear_GEMM.from_linear(linear, 4, GROUP, False, scales.T, zeros.T)
        return packed.state_dict(), linear.weight

    config = transformers.AwqConfig(group_size=GROUP).to_dict()
    model = through(models.random_decoder(kind, num_hidden_layers=1), tmp_path, quantize, config)
    check(client, tmp_path, model, "int4_g32")


@pytest.mark.parametrize(
    ("kind", "bits", "desc_act"), [("qwen3", 8, False), ("qwen3", 4, True), ("qwen3-moe", 4, True)]
)
def test_auto_gptq(client, tmp_path, monkeypatch, kind, bits, desc_act):
    module = submodule("auto_gptq.nn_modules.qlinear.qlinear_cuda", monkeypatch)

    def quantize(matrix):
        n, k = matrix.shape
        groups = (torch.randperm(k) if desc_act else torch.arange(k)) // GROUP
        linear, scales, zeros = rounded(matrix, groups, bits)
        packed = module.QuantLinear(bits, GROUP, k, n, bias=kind == "qwen3")
        packed.pack(linear, scales, zeros, groups.int())
        packed.scales = packed.scales.half()
        return packed.state_dict(), linear.weight

    config = {"quant_method": "gptq", "bits": bits, "group_size": GROUP, "desc_act": desc_act}
    model = through(models.random_decoder(kind, num_hidden_layers=1), tmp_path, quantize, config)
    check(client, tmp_path, model, f"int{bits}_g32")


@pytest.mark.parametrize(("layout", "bits"), [("gptq", 4), ("gptq", 8), ("gptq_v2", 4)])
def test_gptqmodel(client, tmp_path, layout, bits):
    gptqmodel = pytest.importorskip("gptqmodel")
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    settings = {"bits": bits, "group_size": GROUP, "sym": False, "desc_act": True}
    config = gptqmodel.QuantizeConfig(**settings, format=layout, act_group_aware=False)
    config.meta_set_versionable("quantizer", [f"gptqmodel:{gptqmodel.__version__}"])

    def quantize(matrix):
        n, k = matrix.shape
        groups = torch.randperm(k) // GROUP
        linear, scales, zeros = rounded(matrix, groups, bits, least_zero=0)
        packed = TorchLinear(**settings, in_features=k, out_features=n, bias=False)
        packed.pack_original(linear, scales, zeros, groups.int())
        if layout == "gptq":
            with torch.inference_mode():
                convert_gptq_v2_to_v1_format_module(packed, config)
        return packed.state_dict(), linear.weight

    model = models.random_decoder("qwen3", num_hidden_layers=1)
    check(client, tmp_path, through(model, tmp_path, quantize, config.to_dict()), f"int{bits}_g32")


def test_gpt2_whose_floats_are_transposed(client, tmp_path):
    model = tiny_model("gpt2", "AutoModelForCausalLM", n_embd=64).requires_grad_(False)
    model.save_pretrained(tmp_path)
    scheme = SCHEMES["gptq-shuffled"]

    def change(name, matrix):
        if ".c_" not in name or matrix.ndim == 1:
            return {name: matrix}
        parts, values = scheme.draw(tuple(matrix.T.shape))
        model.get_parameter(name).copy_(torch.from_numpy(values.T))
        return {name.removesuffix("weight") + end: torch.from_numpy(x) for end, x in parts.items()}

    rewrite(tmp_path, change, scheme.config["quantization_config"])
    check(client, tmp_path, model, "int4_g32", ways=[True])


def test_fp8_of_transformers(client, tmp_path):
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    config = transformers.FineGrainedFP8Config(weight_block_size=(32, 32))
    operation = Fp8Quantize(types.SimpleNamespace(quantization_config=config))

    def quantize(matrix):
        made = operation.convert({"w.weight": [matrix]})
        parts = {name.removeprefix("w."): tensor for name, tensor in made.items()}
        scales = parts["weight_scale_inv"].repeat_interleave(32, 0).repeat_interleave(32, 1)
        assert (parts["weight"].float() * scales - matrix).abs().max() < matrix.abs().max() / 14
        return parts, parts["weight"].float() * scales

    model = models.random_decoder("qwen3-moe", num_hidden_layers=1)
    check(client, tmp_path, through(model, tmp_path, quantize, config.to_dict()), "fp8_g32")


@pytest.mark.parametrize("is_mxfp4", [False, True])
def test_gpt_oss_computes_only_its_chosen_experts(client, tmp_path, rng, is_mxfp4):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    # Square, so that the shape of a stack does not show whether it is transposed.
    model = models.random_decoder("gpt-oss", intermediate_size=128, num_hidden_layers=2)
    model.save_pretrained(tmp_path)

    def change(name, stack):
        if not name.endswith("_proj"):
            return {name: stack}
        blocks, scales = map(torch.from_numpy, draw_mxfp4(stack.mT.shape, rng)[:2])
        model.get_parameter(name).copy_(convert_moe_packed_tensors(blocks, scales))
        return {f"{name}_blocks": blocks, f"{name}_scales": scales}

    if is_mxfp4:
        rewrite(tmp_path, change, transformers.Mxfp4Config().to_dict())
    check(client, tmp_path, model, *["mxfp4"] * is_mxfp4)
    kinds = {op.WhichOneof("kind") for op in CausalLM(client, tmp_path).program._to_proto().ops}
    assert "routed_linear" in kinds and "matmul" not in kinds
