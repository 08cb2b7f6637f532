"""A traced model as plain data: calls of `Program`'s methods, to be made on any program.

Nothing here needs PyTorch. In a call's arguments, a dict of one key stands for something else:

    {"step": 3}            the result of an earlier call
    {"input": "x"}         one of the trace's inputs
    {"weight": "w"}        a weight, which the caller names
    {"array": 0}           one of the trace's arrays
    {"axis": "length"}     the size of an open axis
    {"size": [f, a, b]}    arithmetic on sizes

A decoder's trace also has calls of "layer_output", which only its `perform` knows.
"""

from __future__ import annotations

import base64
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ballast import _tensors
from ballast._program import Program, Value
from ballast._shapes import Size

_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "mul": operator.mul,
    "floor_div": operator.floordiv,
    "mod": operator.mod,
    "min": lambda a, b: a.min(b) if isinstance(a, Size) else b.min(a),
    "max": lambda a, b: a.max(b) if isinstance(a, Size) else b.max(a),
}


class Axis(NamedTuple):
    """The arguments of `Program.axis`."""

    example: int
    least: int
    most: int | None


class Step(NamedTuple):
    method: str
    args: list[Any]
    options: dict[str, Any]
    part: int | None = None  # Which result, of a method that has several.


Perform: TypeAlias = Callable[[Program, Step, list[Any], dict[str, Any]], Any]
"""Makes a step's call, given what its arguments and options stand for."""


def call(p: Program, step: Step, args: list[Any], options: dict[str, Any]) -> Any:
    return getattr(p, step.method)(*args, **options)


@dataclass
class Trace:
    """`inputs` has dtypes and shapes. A dimension is a number, TOKENS or an axis's name."""

    axes: dict[str, Axis] = field(default_factory=dict)
    inputs: dict[str, tuple[str, list[int | str]]] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)
    outputs: list[Any] = field(default_factory=list)
    arrays: list[NDArray[Any]] = field(default_factory=list)

    def declare(self, p: Program) -> dict[str, Value]:
        """Makes the trace's inputs those of `p`."""
        sizes = {
            name: p.axis(name, example, least=least, most=most)
            for name, (example, least, most) in self.axes.items()
        }
        return {
            name: p.input(name, dtype, [sizes[n] if isinstance(n, str) else n for n in shape])
            for name, (dtype, shape) in self.inputs.items()
        }

    def add_to(
        self,
        p: Program,
        inputs: Mapping[str, Value],
        weight: Callable[[str], str],
        perform: Perform = call,
    ) -> list[Value]:
        """Adds the ops to `p`, and returns the outputs. `weight` gives a name on the server."""
        results: list[Value] = []
        axes = {
            n: inputs[name].shape[i]
            for name, (_, shape) in self.inputs.items()
            for i, n in enumerate(shape)
            if isinstance(n, str)
        }
        meanings: dict[str, Callable[[Any], Any]] = {
            "step": results.__getitem__,
            "input": inputs.__getitem__,
            "weight": weight,
            "array": self.arrays.__getitem__,
            "axis": axes.__getitem__,
            "size": lambda call: _ARITHMETIC[call[0]](*resolve(call[1:])),
        }

        def resolve(argument: Any) -> Any:
            if isinstance(argument, dict):
                ((kind, content),) = argument.items()
                return meanings[kind](content)
            return [*map(resolve, argument)] if isinstance(argument, list | tuple) else argument

        for step in self.steps:
            options = {name: resolve(option) for name, option in step.options.items()}
            result = perform(p, step, resolve(step.args), options)
            results.append(result if step.part is None else result[step.part])
        return [resolve(output) for output in self.outputs]

    def to_json(self) -> dict[str, Any]:
        arrays = [
            (_tensors.dtype_of(array), array.shape, base64.b64encode(array.tobytes()).decode())
            for array in self.arrays
        ]
        return {**vars(self), "arrays": arrays}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Trace:
        arrays = [
            np.frombuffer(base64.b64decode(text), _tensors.NUMPY_DTYPES[dtype]).reshape(shape)
            for dtype, shape, text in data["arrays"]
        ]
        axes = {name: Axis(*axis) for name, axis in data["axes"].items()}
        steps = [Step(*step) for step in data["steps"]]
        return cls(axes, data["inputs"], steps, data["outputs"], arrays)
