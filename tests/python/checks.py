"""The numerical contract, and expecting an error."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from unittest import mock

import grpc
import ml_dtypes
import numpy as np
import pytest

import ballast
from ballast import cli

FLOATS = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}

# Bounds on the normalized mean squared error of an F32 result.
EXACT = 1e-9
LINEAR = 1e-5
HALF_ATTENTION = 2e-5

_ROUNDING = {"float32": 0.0, "float16": 2e-7, "bfloat16": 1e-5}
_SHORTEST_ROW = 64


def assert_within(got: np.ndarray, want, bound: float) -> None:
    """Each row of `got` (all of it, if rows are short) is within `bound`. A NaN fails."""
    want = np.asarray(want, np.float64)
    assert got.shape == want.shape
    axis = -1 if want.ndim and want.shape[-1] >= _SHORTEST_ROW else None

    def squared_error(values: np.ndarray) -> np.ndarray:
        return np.sum((values.astype(np.float64) - want) ** 2, axis)

    energy = np.sum(want**2, axis)
    # A few values can all lie so far between two halves that the nearest is over the allowance.
    rounding = np.maximum(_ROUNDING[got.dtype.name] * energy, squared_error(want.astype(got.dtype)))
    error = squared_error(got)
    worst = np.max(error / np.where(energy > 0, energy, 1), initial=0)
    assert np.all(error <= bound * energy + rounding), f"NMSE {worst:.3g}, bound {bound}"


def normal(rng: np.random.Generator, *shape: int, dtype: str = "f32") -> np.ndarray:
    return np.asarray(rng.standard_normal(shape)).astype(FLOATS[dtype])


@contextmanager
def fails(code: str, *quoted: object, reason: str | None = None) -> Iterator[None]:
    """Expects a `ballast.Error` with the code of that name, whose message has all of `quoted`."""
    with pytest.raises(ballast.Error) as caught:
        yield
    error = caught.value
    assert error.code is grpc.StatusCode[code], error
    assert all(str(part) in error.message for part in quoted), error
    assert reason in (None, error.reason), error


def run_command(*arguments: object) -> str | int | None:
    """Runs the `ballast` command, and returns its exit status or its complaint."""
    argv = ["ballast", *map(str, arguments)]
    with mock.patch.object(sys, "argv", argv), pytest.raises(SystemExit) as stopped:
        cli.main()
    return stopped.value.code


def eventually(condition: Callable[[], object], seconds: float = 30) -> None:
    give_up = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < give_up, "it never happened"
        time.sleep(0.02)
