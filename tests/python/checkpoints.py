"""Quantized Hugging Face folders, written with NumPy, and the values that they stand for."""

import json
import re
import struct
from dataclasses import dataclass, field
from pathlib import Path

import ml_dtypes
import numpy as np

from checks import FLOATS

_NAMES = {
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e8m0fnu": "F8_E8M0",
    "int8": "I8",
    "uint8": "U8",
    "int32": "I32",
    "int64": "I64",
}
_SCALES = FLOATS | {"e8m0": ml_dtypes.float8_e8m0fnu}
ALL = 1 << 30


def write_folder(folder: Path, tensors: dict, config: dict, shards: int = 1) -> Path:
    """Neighbours go to different shards."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    files = {name: f"part{i % shards}.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        header, data = {}, bytearray()
        for name in (name for name in tensors if files[name] == file):
            array = np.asarray(tensors[name])
            span = [len(data), len(data) + array.nbytes]
            kind = _NAMES[array.dtype.name]
            header[name] = {"dtype": kind, "shape": array.shape, "data_offsets": span}
            data += array.tobytes()
        text = json.dumps(header).encode()
        (folder / file).write_bytes(struct.pack("<Q", len(text)) + text + data)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


def pack(fields: np.ndarray, bits: int, order=slice(None)) -> np.ndarray:
    """Words along the last axis, with the first field in the lowest bits."""
    count = 32 // bits
    padded = np.pad(fields, [(0, 0), (0, -fields.shape[1] % count)]).astype(np.uint32)
    words = padded.reshape(len(fields), -1, count)[..., order]
    return (words << (bits * np.arange(count, dtype=np.uint32))).sum(-1, np.uint32).view(np.int32)


@dataclass
class Scheme:
    """`layout` is "fp8", "float", "int" or "pack" (compressed-tensors'), "awq" or "gptq"."""

    layout: str
    bits: int = 4
    tile: tuple[int, int] = (1, 32)
    scales: str = "f16"
    symmetric: bool = False
    shuffled: bool = False
    settings: dict = field(default_factory=dict)

    @property
    def config(self) -> dict:
        rows, columns = self.tile
        group = -1 if columns == ALL else columns
        if self.layout == "fp8":
            own = {"quant_method": "fp8", "activation_scheme": "static"}
            own["weight_block_size"] = None if columns == ALL else self.tile
        elif self.layout in ("awq", "gptq"):
            own = {"quant_method": self.layout, "bits": self.bits, "group_size": group}
            own |= {"version": "GEMM"} if self.layout == "awq" else {"desc_act": self.shuffled}
        else:
            weights = {"num_bits": self.bits, "symmetric": self.symmetric, "observer": "minmax"}
            weights["type"] = "float" if self.layout == "float" else "int"
            if columns == ALL:
                weights["strategy"] = "tensor" if rows == ALL else "channel"
            elif rows == 1:
                weights |= {"strategy": "group", "group_size": group}
            else:
                weights |= {"strategy": "block", "block_structure": self.tile}
            own = {"quant_method": "compressed-tensors", "format": f"{self.layout}-quantized"}
            own["config_groups"] = {"group_0": {"targets": ["Linear"], "weights": weights}}
        return {"quantization_config": own | self.settings}

    def draw(self, shape: tuple[int, int], seed: int = 0) -> tuple[dict, np.ndarray]:
        """A random Linear's tensors, by the ends of their names, and its values in F32."""
        rng, (n, k) = np.random.default_rng([seed, *shape]), shape
        groups = np.arange(k) // self.tile[1]
        if self.shuffled:  # Linears of one input share it.
            groups = np.random.default_rng(k + seed // 3).permutation(groups)
        tiles = (-(-n // self.tile[0]), groups.max() + 1)
        middle = 1 << (self.bits - 1)
        if self.layout in ("fp8", "float"):
            codes = (middle * rng.standard_normal(shape)).clip(-448, 448)
            codes, zeros = codes.astype(ml_dtypes.float8_e4m3fn), np.zeros(tiles)
        else:
            codes = rng.integers(2 * middle, size=shape)
            zeros = (
                np.full(tiles, middle) if self.symmetric else rng.integers(2 * middle, size=tiles)
            )
        scales = (rng.uniform(0.5, 1.5, tiles) / middle / k**0.5).astype(_SCALES[self.scales])
        at = np.ix_(np.arange(n) // self.tile[0], groups)
        values = (codes.astype(np.float64) - zeros[at]) * scales.astype(np.float64)[at]
        return self._stored(codes, zeros, scales, groups.astype(np.int32)), np.float32(values)

    def _stored(self, codes, zeros, scales, groups) -> dict:
        bits, middle = self.bits, 1 << (self.bits - 1)
        if self.layout == "awq":
            words = [pack(x.T, 4, [0, 2, 4, 6, 1, 3, 5, 7]) for x in (codes, zeros)]
            return {"qweight": words[0], "qzeros": words[1], "scales": scales.T}
        if self.layout == "gptq":
            if "meta" in self.settings:
                words = pack(zeros.T, bits) - pack(np.ones_like(zeros.T), bits)
            else:
                words = pack((zeros.T - ("checkpoint_format" not in self.settings)) % 2**bits, bits)
            stored = {"qweight": pack(codes, bits).T, "qzeros": words}
            return stored | {"scales": scales.T, "g_idx": groups}
        if self.layout == "fp8":
            name = "weight_scale" if self.tile[1] == ALL else "weight_scale_inv"
            scales = scales.reshape(()) if self.tile == (ALL, ALL) else scales
            return {"weight": codes, name: scales, "input_scale": np.float32(0.5)}
        stored = {"weight_scale": scales} | ({"weight_g_idx": groups} if self.shuffled else {})
        if self.layout == "pack":
            stored |= {"weight_packed": pack(codes, bits), "weight_shape": np.int64(codes.shape)}
            zeros = pack(zeros.T, bits).T
        else:
            stored["weight"] = codes if self.layout == "float" else np.int8(codes - middle)
            zeros = np.int8(zeros - middle)
        return stored if self.symmetric else stored | {"weight_zero_point": zeros}

    def draw_linears(self, tensors: dict, pattern: str) -> tuple[dict, dict]:
        """Redraws the weights that match. Returns all tensors as stored, and those ones' values."""
        stored, values = {}, {}
        for name, tensor in tensors.items():
            if re.search(pattern, name):
                parts, values[name] = self.draw(tensor.shape, len(values))
                stored |= {name.removesuffix("weight") + end: part for end, part in parts.items()}
            else:
                stored[name] = tensor
        return stored, values


def draw_mxfp4(shape: tuple[int, int, int], rng) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The blocks, the scales and the values of a stack [experts, n, k]."""
    blocks = rng.integers(256, size=(*shape[:2], shape[2] // 32, 16), dtype=np.uint8)
    scales = rng.integers(120, 124, size=blocks.shape[:-1], dtype=np.uint8)
    codes = np.stack([blocks & 15, blocks >> 4], -1).reshape(*scales.shape, 32)
    values = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32)
    return blocks, scales, np.ldexp(values, np.int32(scales)[..., None] - 127).reshape(shape)


_BY_WORDS = {"meta": {"quantizer": ["gptqmodel:2.2.0"]}}
SCHEMES = {
    "fp8-tensor": Scheme("fp8", 8, (ALL, ALL), "f32"),
    "fp8-channel": Scheme("fp8", 8, (1, ALL), "f32"),
    "fp8-block": Scheme("fp8", 8, (128, 128), "bf16"),
    "fp8-powers": Scheme("fp8", 8, (32, 32), "e8m0"),
    "float-channel": Scheme("float", 8, (1, ALL), "bf16", symmetric=True),
    "float-block": Scheme("float", 8, (16, 64), "f32", symmetric=True),
    "int8-channel": Scheme("int", 8, (1, ALL), "bf16", symmetric=True),
    "int8-tensor-zeros": Scheme("int", 8, (ALL, ALL), "f32"),
    "pack4": Scheme("pack", 4, (1, 128), "bf16", symmetric=True),
    "pack4-zeros": Scheme("pack", 4, (1, 32), "f32"),
    "pack4-shuffled": Scheme("pack", 4, (1, 32), shuffled=True),
    "pack8-zeros": Scheme("pack", 8, (1, 64)),
    "awq": Scheme("awq", 4, (1, 64)),
    "gptq": Scheme("gptq", 4, (1, 128)),
    "gptq-channel": Scheme("gptq", 4, (1, ALL)),
    "gptq-v2": Scheme("gptq", 4, settings={"checkpoint_format": "gptq_v2"}),
    "gptq-by-words": Scheme("gptq", 4, settings=_BY_WORDS),
    "gptq-shuffled": Scheme("gptq", 4, shuffled=True),
    "gptq8-shuffled": Scheme("gptq", 8, (1, 64), shuffled=True, settings=_BY_WORDS),
}
