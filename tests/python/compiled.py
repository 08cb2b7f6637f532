"""Compares a compiled module's results with the module's own."""

import numpy as np
import pytest

from checks import assert_within

torch = pytest.importorskip("torch")

F32_MODEL = 1e-6


class Function(torch.nn.Module):
    """`function(*arguments)`, as a module that also holds `parts`."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        self.parts = torch.nn.ModuleDict(parts)

    def forward(self, *arguments):
        return self.function(*arguments, **dict(self.parts.items()))


def stirred(module):
    """For inference, with biases, norms and statistics that are not zeros and ones."""
    for name, tensor in module.requires_grad_(False).state_dict().items():
        if tensor.is_floating_point():
            tensor += (torch.rand_like if "_var" in name else torch.randn_like)(tensor) * 0.1
    return module.eval()


def assert_same(got, want, bound=F32_MODEL):
    """They have one structure, and equal dtypes, integers, infinities and NaNs."""
    (got, structure), (want, wanted) = map(torch.utils._pytree.tree_flatten_with_path, (got, want))
    assert structure == wanted
    for (path, x), (_, y) in zip(got, want, strict=True):
        try:
            _assert_same_leaf(x, y, bound)
        except AssertionError as error:
            raise AssertionError(f"result{torch.utils._pytree.keystr(path)}: {error}") from None


def _assert_same_leaf(x, y, bound):
    if not torch.is_tensor(y):
        assert (type(x), x) == (type(y), y)
        return
    assert (x.dtype, x.shape) == (y.dtype, y.shape), f"{x.dtype}{x.shape}, not {y.dtype}{y.shape}"
    if not y.is_floating_point():
        assert torch.equal(x, y), f"{x}, not {y}"
        return
    x, y = x.detach().float().numpy(), y.detach().float().numpy()
    finite = np.isfinite(y)
    np.testing.assert_array_equal(x[~finite], y[~finite])
    assert_within(np.where(finite, x, 0), np.where(finite, y, 0), bound)
