"""Random graphs of views, maps, reductions and products, against NumPy.

Whatever the passes merge, fold, split or fuse, the results stay those of the ops as written.
"""

from typing import NamedTuple

import numpy as np
import pytest

import ballast
from ballast import TOKENS
from checks import assert_within

ROWS = 11  # No other dimension is a multiple of it, so it marks the tokens axis.
WIDTH = 48
LARGEST = 20_000
ACCUMULATED = 1e-8  # Of twenty F32 ops in a row.


class Pair(NamedTuple):
    value: ballast.Value
    array: np.ndarray


class Maker:
    """Each `op_` method makes a new pair from `x`, or None if `x` does not suit it."""

    def __init__(self, client, rng, along_tokens):
        self.rng, self.along_tokens = rng, along_tokens
        self.p = ballast.Program(client)
        self.weight = np.float32(rng.standard_normal((WIDTH, WIDTH)) / np.sqrt(WIDTH))
        client.upload("w", self.weight)
        shapes = {"x": (ROWS, WIDTH), "y": (ROWS, 3, 4, 4), "z": (ROWS, 1)}
        self.inputs = {name: self.normal(shape) for name, shape in shapes.items()}
        self.pairs = [
            Pair(self.p.input(name, "f32", (TOKENS, *array.shape[1:])), np.float64(array))
            for name, array in self.inputs.items()
        ]

    def normal(self, shape):
        return np.float32(self.rng.standard_normal(shape))

    def choose(self, items):
        return items[self.rng.integers(len(items))] if len(items) else None

    def axis(self, x):
        sizes = enumerate(x.array.shape)
        return self.choose([i for i, n in sizes if self.along_tokens or n % ROWS])

    def grow(self):
        op = self.choose([name for name in dir(self) if name.startswith("op_")])
        made = getattr(self, op)(self.choose(self.pairs[-3:] * 3 + self.pairs))
        if made is not None and made.array.size <= LARGEST and made.array.ndim <= 5:
            self.pairs.append(made)

    def partner(self, x):
        def fits(other):
            pairs = zip(x.array.shape[::-1], other.array.shape[::-1], strict=False)
            return other.array.ndim <= x.array.ndim and all(b in (a, 1) for a, b in pairs)

        return self.choose([other for other in self.pairs if fits(other)])

    def op_tanh(self, x):
        return Pair(x.value.tanh(), np.tanh(x.array))

    def op_scale(self, x):
        return Pair(2 - x.value * 0.5, 2 - x.array * 0.5)

    def op_add(self, x):
        y = self.partner(x)
        return Pair(y.value + x.value, y.array + x.array)

    def op_gate(self, x):
        y = self.partner(x)
        gated = self.p.elementwise("swiglu", x.value, y.value)
        return Pair(gated.sin(), np.sin(x.array / (1 + np.exp(-x.array)) * y.array))

    def op_where(self, x):
        chosen = self.p.where(x.value > 0, x.value, x.value * 0.25)
        return Pair(chosen, np.where(x.array > 0, x.array, x.array * 0.25))

    def op_constant(self, x):
        if x.array.ndim and x.array.shape[-1] % ROWS:
            row = self.normal(x.array.shape[-1])
            return Pair(x.value * self.p.constant(row).cos(), x.array * np.cos(np.float64(row)))
        return None

    def op_permute(self, x):
        order = [int(i) for i in self.rng.permutation(x.array.ndim)]
        return Pair(x.value.permute(order), x.array.transpose(order))

    def op_slice(self, x):
        if (axis := self.axis(x)) is None:
            return None
        size = x.array.shape[axis]
        start, step = int(self.rng.integers(size)), int(self.rng.integers(1, 4))
        index = (slice(None),) * axis + (self.choose([slice(start, size, step), start]),)
        made = Pair(x.value[index], np.asarray(x.array[index]))
        is_clear = isinstance(index[-1], int) or made.array.shape[axis] % ROWS
        return made if is_clear else None

    def op_split(self, x):
        if not x.array.ndim or x.array.shape[-1] % 2 or x.array.shape[-1] % ROWS == 0:
            return None
        shape = (*x.array.shape[:-1], 2, x.array.shape[-1] // 2)
        return self.reshaped(x, shape)

    def op_merge(self, x):
        if x.array.ndim < 2:
            return None
        at = int(self.rng.integers(x.array.ndim - 1))
        shape = x.array.shape
        return self.reshaped(x, (*shape[:at], shape[at] * shape[at + 1], *shape[at + 2 :]))

    def reshaped(self, x, shape):
        marked = [i for i, n in enumerate(shape) if n % ROWS == 0][:1]
        asked = [-1 if i in marked else n for i, n in enumerate(shape)]
        return Pair(x.value.reshape(asked), x.array.reshape(shape))

    def op_repeat(self, x):
        marked = [TOKENS if n % ROWS == 0 else n for n in x.array.shape]
        repeated = np.broadcast_to(x.array[..., None], (*x.array.shape, 3))
        return Pair(x.value[..., None].expand(*marked, 3), repeated)

    def op_concat(self, x):
        if (axis := self.axis(x)) is None:
            return None
        joined = self.p.concat([x.value, -x.value], axis=axis)
        return Pair(joined, np.concatenate([x.array, -x.array], axis))

    def op_reduce(self, x):
        if (axis := self.axis(x)) is None:
            return None
        kind, keep = self.choose(["mean", "max", "min"]), bool(self.rng.integers(2))
        want = getattr(x.array, kind)(axis, keepdims=keep)
        return Pair(getattr(x.value, kind)(axis, keep), np.asarray(want))

    def op_softmax(self, x):
        if not x.array.ndim or not (self.along_tokens or x.array.shape[-1] % ROWS):
            return None
        powers = np.exp(x.array)
        return Pair(self.p.softmax(x.value), powers / powers.sum(-1, keepdims=True))

    def op_linear(self, x):
        if x.array.shape[-1:] != (WIDTH,):
            return None
        y = Pair(self.p.linear(x.value, "w"), x.array @ np.float64(self.weight).T)
        if self.rng.integers(2):
            return y
        return Pair(y.value[..., :16] * y.value[..., 32:], y.array[..., :16] * y.array[..., 32:])

    def op_square(self, x):
        shape = x.array.shape
        if len(shape) < 2 or not (self.along_tokens or shape[-1] * shape[-2] % ROWS):
            return None
        product = x.value @ x.value.transpose() / shape[-1]
        return Pair(product.tanh(), np.tanh(x.array @ x.array.swapaxes(-1, -2) / shape[-1]))


@pytest.mark.parametrize("along_tokens", [False, True])
def test_random_programs_equal_numpy(client, along_tokens):
    for seed in range(150):
        maker = Maker(client, np.random.default_rng([seed, along_tokens]), along_tokens)
        for _ in range(20):
            maker.grow()
        made = list({pair.value: pair for pair in maker.pairs[3:]}.values())
        returned = {
            f"out{i}": made[i] for i in {len(made) - 1, *maker.rng.integers(len(made), size=2)}
        }
        maker.p.output(**{name: pair.value + 0 for name, pair in returned.items()})

        results = client.run(maker.p, maker.inputs)
        for name, (value, array) in returned.items():
            assert results[name].shape == array.shape, seed
            assert_within(results[name].ravel() + 1, array.ravel() + 1, ACCUMULATED)
            for stated, size in zip(value.shape, array.shape, strict=True):
                assert stated in (size, None) or (stated, size) == (TOKENS, ROWS), seed
