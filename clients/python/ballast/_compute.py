"""Turns ops and programs into requests, and replies into arrays, for `Client` and `Workspace`."""

from __future__ import annotations

import math
import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from google.protobuf.duration_pb2 import Duration
from google.protobuf.message import Message

from ballast import _records, _tensors
from ballast._agreement import Agreement, Names
from ballast._channel import Answer
from ballast._connection import Connection
from ballast._errors import Error, invalid
from ballast._framing import Outgoing
from ballast._op import LISTS, Kept, Op, Operand, Options
from ballast._ops import Ops
from ballast._program import TOKENS, Program, Value
from ballast._replicas import Replicas
from ballast._runtime import Runtime
from ballast._tensors import Array
from ballast.v1 import compute_pb2

if TYPE_CHECKING:
    from typing_extensions import Unpack

_T = TypeVar("_T")

_OPS_WITH_STREAMS = {
    "linear": compute_pb2.LinearRequest,
    "attention": compute_pb2.AttentionRequest,
    "elementwise": compute_pb2.ElementwiseRequest,
}
# Other clients' programs can push ours out of the server's set between creating and running it.
_MOST_CREATIONS = 4

_weights_of_programs: weakref.WeakKeyDictionary[Program, tuple[str, Names]]
_weights_of_programs = weakref.WeakKeyDictionary()


def duration(seconds: float) -> Duration:
    return Duration(seconds=math.floor(seconds), nanos=int(seconds % 1 * 1e9))


@dataclass
class Session:
    """What a client shares with its workspaces."""

    runtime: Runtime
    replicas: Replicas
    timeout: Duration

    def last_reply(self) -> _records.Reply | None:
        reply = getattr(self.runtime.local(), "reply", None)
        return reply and _records.reply(*reply)


def named_weights(message: Message) -> Iterator[str]:
    for descriptor, content in message.ListFields():
        if isinstance(content, str) and descriptor.name == "weight":
            yield content
        elif descriptor.message_type:
            for part in [content] if isinstance(content, Message) else content:
                if isinstance(part, Message):
                    yield from named_weights(part)


def weights_of(program: Program) -> Names:
    """The weights that it uses. They are remembered for as long as it keeps its id."""
    program_id, names = _weights_of_programs.get(program, ("", frozenset()))
    if program_id != program._id:
        names = frozenset(named_weights(program._to_proto()))
        _weights_of_programs[program] = program._id or "", names
    return names


def weights_version(answer: Answer) -> str:
    return answer[0].weights_version


def register(
    connection: Connection, program: Program, device: str | None
) -> compute_pb2.CreateProgramResponse:
    request = compute_pb2.CreateProgramRequest(program=program._to_proto(), device=device)
    response = connection.call(request, compute_pb2.CreateProgramResponse)
    program._id = response.program_id
    return response


def with_program_id(
    connection: Connection, program: Program, device: str | None, use: Callable[[str], _T]
) -> _T:
    """Calls `use` with the id of `program`, which is registered whenever the server lacks it."""
    program_id = program._id or register(connection, program, device).program_id
    for _ in range(_MOST_CREATIONS):
        try:
            return use(program_id)
        except Error as error:
            if error.reason != "program_not_found":
                raise
        program_id = register(connection, program, device).program_id
    return use(program_id)


class Request:
    """One request of a compute stream, which can be sent any number of times."""

    def __init__(self, kind: Any, options: Options) -> None:
        if not options.keys() <= Options.__optional_keys__:
            unknown = ", ".join(options.keys() - Options.__optional_keys__)
            raise TypeError(f"unexpected keyword argument: {unknown}")
        self.kind = kind
        self.header: dict[str, Any] = {
            "options": {"device": options.get("device"), "profile": options.get("profile")}
        }
        if (lengths := options.get("lengths")) is not None:
            self.header["sequence_lengths"] = lengths
        if (position := options.get("position")) is not None:
            self.header["position"] = position
        self.stored: Program | None = None  # The program that it names by id.
        self.op: Op | None = None  # If that is all that it runs.
        self.appends: int | None = None  # The tokens that it adds to KV caches, if it uses any.
        self.reads: set[str] = set()  # Kept tensors, and those that it replaces.
        self.writes: set[str] = set()
        self.torch_operand: Any = None
        self._data: list[memoryview] = []

    def add(self, operand: Operand, declared: str | None = None) -> dict[str, Any]:
        """Takes a tensor along, and returns the fields of the `Operand` that names it."""
        if isinstance(operand, Kept):
            self.reads.add(operand.name)
            return {"kept": operand.name}
        if self.torch_operand is None:
            self.torch_operand = _tensors.first_torch_tensor([operand])
        array = _tensors.as_value(operand, declared)
        self._data.append(_tensors.raw_bytes(array))
        return {"sent": _tensors.wire_type(_tensors.dtype_of(array), array.shape)}

    def outgoing(self, **fields: object) -> Outgoing:
        """What carries it, with these `fields` added to its header."""
        return self.kind(header={**self.header, **fields}).SerializeToString(), self._data

    def send(self, connection: Connection, agreement: Agreement) -> Answer:
        if not agreement.concerns(connection):
            return self._send(connection)
        names = self._weights()
        return agreement.run(connection, names, lambda: self._send(connection), weights_version)

    def _weights(self) -> Names:
        if self.stored is not None:
            return weights_of(self.stored)
        if self.op is not None:
            named = (self.op.attributes.get("weight"), *self.op.operands.values())
            return frozenset(name for name in named if isinstance(name, str))
        return frozenset(named_weights(self.header["program"]))

    def _send(self, connection: Connection) -> Answer:
        def exchange(program_id: str) -> Answer:
            return connection.exchange(kind, self.outgoing(program_id=program_id))

        kind = self.kind.__name__
        if self.stored is None:
            return connection.exchange(kind, self.outgoing())
        return with_program_id(connection, self.stored, self.header["options"]["device"], exchange)


def _leading_size(operand: Operand) -> int:
    shape = operand.shape if hasattr(operand, "shape") else (len(operand),)
    return int(shape[0]) if shape else 0


def _op_request(op: Op, options: Options) -> Request:
    request = Request(_OPS_WITH_STREAMS[op.kind], options)
    if op.kind != "attention" and len(request.header) > 1:
        raise invalid(f"{op.kind} takes no lengths or position")
    request.op = op
    request.header["op"] = op.fields(request.add)
    request.header["output_dtype"] = _tensors.dtype_number(op.dtype)
    if keep := _keep(options, op.results):
        request.header["keep"] = keep[op.results[0]]
        request.writes.update(keep.values())
    if op.attributes.get("cache") is not None:
        request.appends = _leading_size(op.operands["k"])
    return request


def run_request(program: Program, inputs: Mapping[str, Operand], options: Options) -> Request:
    """A request for `program` that does not yet say where the server finds it."""
    declared = program._inputs
    if not isinstance(inputs, Mapping):
        raise invalid(f"the inputs are a dict of {list(declared)}, not {type(inputs).__name__}")
    if inputs.keys() != declared.keys():
        raise invalid(f"the program takes the inputs {list(declared)}, not {list(inputs)}")
    request = Request(compute_pb2.RunRequest, options)
    request.header["inputs"] = [
        {"name": name, "operand": request.add(inputs[name], kind.dtype)}
        for name, kind in declared.items()
    ]
    if keep := _keep(options, list(program._outputs)):
        request.header["keep"] = keep
        request.writes.update(keep.values())
    if program._has_cache:
        packed = (name for name, kind in declared.items() if kind.shape[:1] == (TOKENS,))
        request.appends = next((_leading_size(inputs[name]) for name in packed), 0)
    return request


def inline_request(program: Program, inputs: Mapping[str, Operand], options: Options) -> Request:
    request = run_request(program, inputs, options)
    request.header["program"] = program._to_proto()
    return request


def declare(program: Program, name: str, operand: Operand, packed: bool = False) -> Value:
    """Declares an input of the type of `operand`."""
    if isinstance(operand, Kept):
        dtype, shape = operand.dtype, operand.shape
    else:
        array = _tensors.as_value(operand)
        dtype, shape = _tensors.dtype_of(array), array.shape
    return program.input(name, dtype, (TOKENS, *shape[1:]) if packed and shape else shape)


def _one_op_request(op: Op, options: Options) -> Request:
    """A request for an op that has no stream of its own."""
    program = Program()
    inputs: dict[str, Operand] = {}
    sequenced = options.get("lengths") is not None or options.get("position") is not None

    def bind(name: str, operand: Operand) -> Operand:
        if operand is None or isinstance(operand, str):
            return operand
        if name in LISTS:
            return [bind(f"{name}.{i}", part) for i, part in enumerate(operand)]
        inputs[name] = operand
        by_token = op.kind == "sample" or name in ("x", "positions", "indices", "scales")
        return declare(program, name, operand, by_token and (sequenced or op.kind == "pool"))

    operands = {name: bind(name, operand) for name, operand in op.operands.items()}
    results = program._apply(op._replace(operands=operands), {})
    program.output(**dict(zip(op.results, results, strict=True)))
    return inline_request(program, inputs, options)


def _keep(options: Options, outputs: Sequence[str]) -> Mapping[str, str]:
    """From the outputs that are to be kept, to their names in the workspace."""
    keep = options.get("keep") or {}
    if isinstance(keep, str):
        if len(outputs) != 1:
            raise invalid(f"there are {len(outputs)} results, so keep must map some of {outputs}")
        return {outputs[0]: keep}
    if unknown := [name for name in keep if name not in outputs]:
        raise invalid(f"cannot keep {unknown}: the results are {outputs}")
    return keep


class Compute(Ops[Array]):
    """Runs ops and programs. Results are PyTorch tensors if an operand is one, else NumPy's."""

    def __init__(self, session: Session) -> None:
        self._session = session

    @abstractmethod
    def _deliver(self, request: Request) -> tuple[Connection, Answer]:
        """Sends `request`, as often as is needed and safe. Returns who answered, and what."""

    def run(
        self, program: Program, inputs: Mapping[str, Operand], **options: Unpack[Options]
    ) -> dict[str, Array]:
        """Runs `program` in one round trip, once the server knows it. Returns its outputs."""
        request = run_request(program, inputs, options)
        request.stored = program
        return self._execute(request)

    def _apply(self, op: Op, options: Options) -> Sequence[Array]:
        make_request = _op_request if op.kind in _OPS_WITH_STREAMS else _one_op_request
        return list(self._execute(make_request(op, options)).values())

    def _execute(self, request: Request) -> dict[str, Array]:
        request.header["options"]["timeout"] = self._session.timeout
        return self._results(request, *self._deliver(request))

    def _results(
        self, request: Request, connection: Connection, answer: Answer
    ) -> dict[str, Array]:
        header, data = answer
        self._session.runtime.local().reply = connection.address, header
        results: dict[str, Array] = {}
        offset = 0
        for output in header.outputs:
            kind = output.type
            if output.kept:
                keep = request.header["keep"]
                name = keep if isinstance(keep, str) else keep[output.name]
                results[output.name] = Kept(name, _tensors.dtype_name(kind.dtype), (*kind.shape,))
                continue
            array = _tensors.from_bytes(data, offset, kind)
            offset += array.nbytes
            like = request.torch_operand
            results[output.name] = array if like is None else _tensors.to_torch(array, like)
        return results
