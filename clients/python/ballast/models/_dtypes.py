"""Which float type a model computes in, and what its weights are rounded to as they load."""

from __future__ import annotations

from ballast._errors import invalid
from ballast.models._file import ModelFile

FLOATS = ("f32", "f16", "bf16")


def check_dtype(name: str, dtype: str | None, *others: str) -> None:
    if dtype not in (None, *FLOATS, *others):
        raise invalid(f"{name} is {dtype!r}, not one of {', '.join((*FLOATS, *others))}")


def settle_dtype(file: ModelFile, asked: str | None) -> str:
    """Of a folder's activations: by default its matrices', if those are all of one float type.

    If 16 bits are asked of floats of another type, `file` is set to round them.
    """
    matrices = {file.loaded_dtype(name) for name, shape in file.shapes.items() if len(shape) == 2}
    matrices -= {"i32", "i64", "bool"}
    if not matrices.issubset(FLOATS):
        return asked or "f32"
    if asked is None:
        return matrices.pop() if len(matrices) == 1 else "f32"
    if asked != "f32" and matrices != {asked}:
        file.round_to(asked)
    return asked
