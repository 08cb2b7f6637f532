"""Builds programs: lists of ops that the server checks once and runs in one round trip."""

from __future__ import annotations

import inspect
import numbers
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ballast import _tensors
from ballast._errors import invalid
from ballast._op import LISTS, Op, Operand, Options
from ballast._ops import Ops
from ballast._records import TensorType
from ballast._shapes import TOKENS, Extent, Shape, Size, SizeTable, UnknownWeightError, on_wire
from ballast._sorted_weight import with_sorted_input
from ballast._tensors import dtype_number, wire_type
from ballast._value import Value
from ballast.v1 import program_pb2

if TYPE_CHECKING:
    from ballast._client import Client

__all__ = ["TOKENS", "Program", "Value"]


class Program(Ops[Value]):
    """An ordered list of ops over named values. Build it on one thread; run it from any.

        p = Program()
        x = p.input("x", "f32", (TOKENS, 256))
        p.output(y=x + p.linear(p.linear(x, "up").gelu(), "down"))
        y = client.run(p, {"x": array})["y"]

    Shapes are checked by the server, when the program is first registered or run. With a
    `client`, `Value.shape` can ask it for the shapes of weights.
    """

    def __init__(self, client: Client | None = None) -> None:
        if client is not None and inspect.iscoroutinefunction(client.weight):
            raise invalid("shapes cannot be awaited: give a program a ballast.Client, or none")
        self._client = client
        self._message = program_pb2.Program()
        self._inputs: dict[str, TensorType] = {}
        self._outputs: dict[str, str] = {}  # From the caller's name to the value's.
        self._has_cache = False
        self._id: str | None = None  # As a server derived it from the content.
        self._sizes = SizeTable()
        self._shapes: dict[str, Shape | Exception] = {}
        self._unshaped: list[tuple[Op, list[str]]] = []  # Shapes are found only when asked for.

    @classmethod
    def parse(cls, serialized: bytes) -> Program:
        """The program that `serialize` gave, to be run as it is."""
        program = cls()
        message = program._message
        message.ParseFromString(serialized)
        for declared in message.inputs:
            dtype = _tensors.dtype_name(declared.type.dtype)
            program._inputs[declared.name] = TensorType(dtype, tuple(declared.type.shape))
        program._outputs = {name: name for name in message.outputs}
        program._sizes.messages = list(message.sizes)
        program._has_cache = any(op.attention.HasField("cache") for op in message.ops)
        message.ClearField("outputs")
        message.ClearField("sizes")
        return program

    def axis(self, name: str, example: int, *, least: int = 0, most: int | None = None) -> Size:
        """A dimension for inputs that each run chooses. `register` checks it at `example`."""
        return self._sizes.axis(name, example, least, most)

    def input(self, name: str, dtype: str, shape: Sequence[Extent]) -> Value:
        """Declares an input. Its first dimension may be `TOKENS` or `SEQUENCES`, any a `Size`."""
        if name in self._inputs:
            raise invalid(f"the program has an input {name!r} already")
        self._message.inputs.add(name=name, type=wire_type(dtype, on_wire(list(shape))))
        self._inputs[name] = TensorType(dtype, tuple(on_wire(list(shape))))
        self._shapes[name] = tuple(shape)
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
        return self._apply(Op("positions", {}, {}, lambda _: (TOKENS,)), {})[0]

    def arange(self, count: Extent) -> Value:
        """I64 [count]: 0, 1, ..."""
        return self._apply(Op("arange", {}, {"count": count}, lambda _: (count,)), {})[0]

    def constant(self, data: _tensors.Array) -> Value:
        """A small array that the program holds. An array that is an operand becomes one."""
        array = _tensors.as_value(data)
        kind = wire_type(_tensors.dtype_of(array), array.shape)
        attributes = {"type": kind, "data": bytes(_tensors.raw_bytes(array))}
        shape = array.shape
        return self._apply(Op("constant", {}, attributes, lambda _: shape), {})[0]

    def bind(self, versions: Mapping[str, str]) -> None:
        """Has runs fail with `weight_replaced` unless these weights have these versions."""
        self._message.weight_versions.update(versions)
        self._id = None

    def limit_length(self, tokens: int) -> None:
        """Has runs fail in which a sequence, with what is cached of it, has more tokens."""
        self._message.max_length = tokens
        self._id = None

    def serialize(self) -> bytes:
        """The program as a `ballast.v1.Program` message, which a client in any language can run."""
        return self._to_proto().SerializeToString(deterministic=True)

    def _apply(self, op: Op, options: Options) -> Sequence[Value]:
        if options:
            raise TypeError(f"an op in a program takes no {', '.join(options)}")
        op = with_sorted_input(self, op)
        fields = op.fields(lambda operand: {"value": self._as_value(operand)._name})
        stem = f"{op.kind}.{len(self._message.ops)}"
        names = [stem] if len(op.results) == 1 else [f"{stem}.{part}" for part in op.results]
        added = self._message.ops.add(
            outputs=names, output_dtype=dtype_number(op.dtype), **{op.kind: fields}
        )
        getattr(added, op.kind).SetInParent()
        self._has_cache |= fields.get("cache") is not None
        self._unshaped.append((op, names))
        self._id = None
        return [Value(self, name) for name in names]

    def _as_value(self, operand: Operand) -> Value:
        is_array = isinstance(operand, np.ndarray) or hasattr(operand, "__dlpack__")
        return self.constant(operand) if is_array else self._own(operand)

    def _shape_of(self, value: Value) -> Shape:
        for op, names in self._unshaped:
            shape: Shape | Exception
            try:
                shape = op.shape(self._operand_shape)
            except (LookupError, ValueError, ZeroDivisionError) as error:
                shape = error
            self._shapes.update(dict.fromkeys(names, shape))
        self._unshaped.clear()
        try:
            return self._operand_shape(value)
        except UnknownWeightError as error:
            why = f"depends on weight {error}: make the program with Program(client)"
        except (LookupError, ValueError, ZeroDivisionError):
            why = "is undefined, since operands disagree: client.register(program) says where"
        raise invalid(f"the shape of {value._name!r} {why}")

    def _operand_shape(self, operand: Any) -> Shape:
        if operand is None or isinstance(operand, numbers.Real | Size):
            return ()
        if isinstance(operand, str):
            if self._client is None:
                raise UnknownWeightError(operand)
            return self._client.weight(operand).shape
        shape = self._shapes[operand._name] if isinstance(operand, Value) else tuple(operand.shape)
        if isinstance(shape, Exception):
            raise shape
        return shape

    def _own(self, operand: object) -> Value:
        if not isinstance(operand, Value):
            kind = type(operand).__name__
            raise invalid(f"a program cannot hold a {kind}: upload it, or make it an input")
        if operand._program is not self:
            raise invalid(f"value {operand._name!r} belongs to another program")
        return operand

    def _to_proto(self) -> program_pb2.Program:
        """The message, in which outputs go by the caller's names."""
        message = program_pb2.Program(outputs=self._outputs, sizes=self._sizes.messages)
        message.MergeFrom(self._message)
        renamed = {value: name for name, value in self._outputs.items()}
        for op in message.ops:
            op.outputs[:] = [renamed.get(name, name) for name in op.outputs]
            _rename_operands(op, renamed)
        return message


def _rename_operands(op: program_pb2.Op, renamed: Mapping[str, str]) -> None:
    for field, content in getattr(op, str(op.WhichOneof("kind"))).ListFields():
        if field.message_type is program_pb2.Operand.DESCRIPTOR:
            for operand in content if field.name in LISTS else [content]:
                if operand.value in renamed:
                    operand.value = renamed[operand.value]
