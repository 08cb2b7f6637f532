"""Builds programs: lists of ops that the server checks once and runs in one round trip."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from types import EllipsisType

from ballast._errors import invalid
from ballast._ops import Op, Operand, Ops, Options
from ballast._records import TensorType
from ballast._tensors import dtype_number, wire_type
from ballast.v1 import program_pb2

TOKENS = -1
"""As an input's first dimension: the axis whose size each run chooses."""


def _unary(function: str) -> Callable[[Value], Value]:
    return lambda x: x._program.elementwise(function, x)


def _binary(function: str) -> Callable[[Value, Operand], Value]:
    return lambda a, b: a._program.elementwise(function, a, b)


def _reflected(function: str) -> Callable[[Value, Operand], Value]:
    return lambda b, a: b._program.elementwise(function, a, b)


class Value:
    """An input or a result in a `Program`. Its operators and methods add ops to that program."""

    __array_ufunc__ = None  # NumPy's operators then defer to ours.
    __iter__ = None  # Or Python would iterate by indexing.

    def __init__(self, program: Program, name: str) -> None:
        self._program = program
        self._name = name

    def __repr__(self) -> str:
        return f"<ballast.Value {self._name}>"

    __add__, __radd__ = _binary("add"), _reflected("add")
    __sub__, __rsub__ = _binary("sub"), _reflected("sub")
    __mul__, __rmul__ = _binary("mul"), _reflected("mul")
    __truediv__, __rtruediv__ = _binary("div"), _reflected("div")
    __pow__, __rpow__ = _binary("pow"), _reflected("pow")
    __neg__ = _unary("neg")
    __abs__ = _unary("abs")
    exp = _unary("exp")
    log = _unary("log")
    sqrt = _unary("sqrt")
    rsqrt = _unary("rsqrt")
    tanh = _unary("tanh")
    sigmoid = _unary("sigmoid")
    relu = _unary("relu")
    silu = _unary("silu")
    gelu = _unary("gelu")
    gelu_tanh = _unary("gelu_tanh")

    def astype(self, dtype: str) -> Value:
        return self._program.elementwise("cast", self, dtype=dtype)

    def reshape(self, *shape: int) -> Value:
        return self._program.reshape(self, shape)

    def __getitem__(self, index: slice | tuple[slice | EllipsisType, ...]) -> Value:
        """Slices with a step of 1, and at most one ellipsis: `x[..., :64]`."""
        items = index if isinstance(index, tuple) else (index,)
        result, shift = self, 0
        for axis, item in enumerate(items):
            if item is Ellipsis and shift == 0:
                shift = -len(items)
            elif not isinstance(item, slice) or item.step not in (None, 1):
                raise invalid(f"a value takes slices with a step of 1 and one ..., not {item!r}")
            elif item != slice(None):
                result = self._program.slice(result, item.start or 0, item.stop, axis=axis + shift)
        return result


class Program(Ops[Value]):
    """An ordered list of ops over named values. Build it on one thread; run it from any.

        p = Program()
        x = p.input("x", "f32", (TOKENS, 256))
        p.output(y=x + p.linear(p.linear(x, "up").gelu(), "down"))
        y = client.run(p, {"x": array})["y"]

    Shapes are checked by the server, when the program is first registered or run.
    """

    def __init__(self) -> None:
        self._message = program_pb2.Program()
        self._inputs: dict[str, TensorType] = {}
        self._outputs: dict[str, str] = {}  # From the caller's name to the value's.
        self._has_cache = False
        self._id: str | None = None  # As a server derived it from the content.

    def input(self, name: str, dtype: str, shape: Sequence[int]) -> Value:
        """Declares an input. Its first dimension may be `TOKENS`."""
        if name in self._inputs:
            raise invalid(f"the program has an input {name!r} already")
        self._message.inputs.add(name=name, type=wire_type(dtype, shape))
        self._inputs[name] = TensorType(dtype, tuple(shape))
        self._id = None
        return Value(self, name)

    def output(self, **values: Value) -> None:
        """Names values that a run returns."""
        for name, value in values.items():
            if name in self._outputs:
                raise invalid(f"the program has an output {name!r} already")
            self._own(value)
            if name != value._name and name in self._inputs:
                raise invalid(f"output {name!r} has the name of an input")
            named = value._name in self._inputs or value._name in self._outputs.values()
            if named and name != value._name:
                raise invalid(f"output {name!r} has another name already: copy it with astype")
            self._outputs[name] = value._name
            self._id = None

    def positions(self) -> Value:
        """I32 [tokens]: each token's index in its sequence, plus the run's position."""
        return self._apply(Op("positions", {}, {}), {})[0]

    def serialize(self) -> bytes:
        """The program as a `ballast.v1.Program` message, which a client in any language can run."""
        return self._to_proto().SerializeToString(deterministic=True)

    def _apply(self, op: Op, options: Options) -> Sequence[Value]:
        if options:
            raise TypeError(f"an op in a program takes no {', '.join(options)}")
        stem = f"{op.kind}.{len(self._message.ops)}"
        names = [stem] if len(op.results) == 1 else [f"{stem}.{part}" for part in op.results]
        fields = op.fields(lambda operand: {"value": self._own(operand)._name})
        added = self._message.ops.add(
            outputs=names, output_dtype=dtype_number(op.dtype), **{op.kind: fields}
        )
        getattr(added, op.kind).SetInParent()
        self._has_cache |= fields.get("cache") is not None
        self._id = None
        return [Value(self, name) for name in names]

    def _own(self, operand: object) -> Value:
        if not isinstance(operand, Value):
            kind = type(operand).__name__
            raise invalid(f"a program cannot hold a {kind}: upload it, or make it an input")
        if operand._program is not self:
            raise invalid(f"value {operand._name!r} belongs to another program")
        return operand

    def _to_proto(self) -> program_pb2.Program:
        """The message, in which outputs go by the caller's names."""
        message = program_pb2.Program(outputs=self._outputs)
        message.MergeFrom(self._message)
        renamed = {value: name for name, value in self._outputs.items()}
        for op in message.ops:
            op.outputs[:] = [renamed.get(name, name) for name in op.outputs]
            _rename_operands(op, renamed)
        return message


def _rename_operands(op: program_pb2.Op, renamed: Mapping[str, str]) -> None:
    for field, content in getattr(op, str(op.WhichOneof("kind"))).ListFields():
        if field.message_type is program_pb2.Operand.DESCRIPTOR:
            for operand in content if field.name == "parts" else [content]:
                if operand.value in renamed:
                    operand.value = renamed[operand.value]
