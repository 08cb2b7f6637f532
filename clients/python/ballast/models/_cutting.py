"""Cuts a decoder's program between layers, into programs that hand one value on to the next.

It goes by data flow alone, so built-in and traced models are cut alike. A layer is an attention
with a KV cache. What does not depend on the tokens is computed by each piece that needs it, and
an output is returned by the piece in which it is made.
"""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from ballast._compute import named_weights
from ballast._program import TOKENS, Program
from ballast._records import TensorType
from ballast._tensors import wire_type
from ballast.v1 import program_pb2

_TOKEN_OUTPUTS: weakref.WeakKeyDictionary[Program, frozenset[str]] = weakref.WeakKeyDictionary()


class Layers:
    """Attributes:
    count: Of the program's layers.
    cuts: For each number of layers after which one value is all that goes on, that value.
    """

    def __init__(self, program: Program) -> None:
        self._whole = program._to_proto()
        self._ops = [(op, set(_values_read(op))) for op in self._whole.ops]
        self._ops = self._needed(range(len(self._ops)), self._whole.outputs, None)
        inputs = {each.name for each in self._whole.inputs if TOKENS in each.type.shape}
        last_reader = {name: i for i, (_, reads) in enumerate(self._ops) for name in reads}
        self.count = 0
        self.cuts: dict[int, str] = {}
        self._ends: dict[int, int] = {}  # How many ops lie before each cut.
        live: set[str] = set()
        for index, (op, reads) in enumerate(self._ops):
            self.count += _is_layer(op)
            if reads & (inputs | live):
                live.update(op.outputs)
            live = {name for name in live if last_reader.get(name, index) > index}
            if len(live) == 1:
                (self.cuts[self.count],) = live
                self._ends[self.count] = index + 1
        self.cuts = {layers: name for layers, name in self.cuts.items() if 0 < layers < self.count}
        self._ends |= {0: 0, self.count: len(self._ops)}

    def weights(self, start: int, stop: int) -> set[str]:
        """Those that the layers from `start` up to `stop` use."""
        return {name for op, _ in self._between(start, stop) for name in named_weights(op)}

    def piece(self, start: int, stop: int, types: Mapping[int, TensorType]) -> Program:
        """Its input and output at a cut are named "hidden.LAYERS", and have the tokens axis first.

        `types` are those of the values in `cuts`. Without that at `stop`, it alone is output.
        """
        whole, ops = self._whole, self._between(start, stop)
        outputs = self._outputs(start, stop)
        read = {name for _, reads in ops for name in reads}.union(outputs)
        inputs = [each for each in whole.inputs if each.name in read]
        message = program_pb2.Program(inputs=inputs, sizes=whole.sizes, max_length=whole.max_length)

        def reshape(value: str, shape: Sequence[int], result: str) -> None:
            message.ops.add(outputs=[result], reshape={"x": {"value": value}, "shape": shape})

        if start:
            name, kind = f"hidden.{start}", types[start]
            message.inputs.add(name=name, type=wire_type(kind.dtype, _as_rows(kind)))
            reshape(name, kind.shape, self.cuts[start])
        message.ops.extend(op for op, _ in ops)
        message.outputs[:] = outputs
        if stop in types:
            message.outputs.append(f"hidden.{stop}")
            reshape(self.cuts[stop], _as_rows(types[stop]), message.outputs[-1])
        elif stop in self.cuts:
            message.outputs[:] = [self.cuts[stop]]
        return Program.parse(message.SerializeToString())

    def even_cuts(self, pieces: int, sizes: Mapping[str, int]) -> list[int]:
        """Where to cut, so that the pieces' weights are near to one another in size."""
        places = sorted(self.cuts)
        spans = itertools.pairwise([0, *places, self.count])
        *totals, total = itertools.accumulate(
            sum(sizes[name] for name in self.weights(*span)) for span in spans
        )
        chosen = [-1]
        for done in range(1, pieces):
            free = range(chosen[-1] + 1, len(places) - (pieces - 1 - done))
            chosen.append(min((abs(totals[i] * pieces - total * done), i) for i in free)[1])
        return [places[index] for index in chosen[1:]]

    def _outputs(self, start: int, stop: int) -> list[str]:
        ops = self._ops[self._ends[start] : self._ends[stop]]
        made = {name for op, _ in ops for name in op.outputs}
        made.update(each.name for each in self._whole.inputs if not start)
        return [name for name in self._whole.outputs if name in made]

    def _between(self, start: int, stop: int) -> list[tuple[program_pb2.Op, set[str]]]:
        outputs = [*self._outputs(start, stop), *filter(None, [self.cuts.get(stop)])]
        own = range(self._ends[start], self._ends[stop])
        return self._needed(own, outputs, self.cuts.get(start))

    def _needed(
        self, own: range, outputs: Collection[str], given: str | None
    ) -> list[tuple[program_pb2.Op, set[str]]]:
        """For these outputs, and for the caches of the ops in `own`."""
        wanted, ops = set(outputs), []
        for index in reversed(range(own.stop)):
            op, reads = self._ops[index]
            if not wanted.isdisjoint(op.outputs) or (index in own and _is_layer(op)):
                wanted |= reads - {given}
                ops.append((op, reads))
        return ops[::-1]


def token_outputs(program: Program) -> frozenset[str]:
    """Those of a finished decoder that have the tokens axis, which only `pool` takes away."""
    if program not in _TOKEN_OUTPUTS:
        values = {name for name, kind in program._inputs.items() if TOKENS in kind.shape}
        for op in program._message.ops:
            kind = op.WhichOneof("kind")
            if kind == "positions" or (kind != "pool" and not values.isdisjoint(_values_read(op))):
                values.update(op.outputs)
        names = (name for name, value in program._outputs.items() if value in values)
        _TOKEN_OUTPUTS[program] = frozenset(names)
    return _TOKEN_OUTPUTS[program]


def _is_layer(op: program_pb2.Op) -> bool:
    return op.attention.HasField("cache")


def _as_rows(kind: TensorType) -> tuple[int, int]:
    return TOKENS, math.prod(size for size in kind.shape if size != TOKENS)


def _values_read(op: program_pb2.Op) -> Iterator[str]:
    for field, content in getattr(op, str(op.WhichOneof("kind"))).ListFields():
        if field.message_type is program_pb2.Operand.DESCRIPTOR:
            operands = content if isinstance(content, Iterable) else [content]
            yield from (operand.value for operand in operands if operand.value)
