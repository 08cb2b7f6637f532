"""One request that steps many workspaces, and that the server may repeat by itself."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from ballast import _compute, _errors
from ballast._agreement import Names
from ballast._channel import Answer
from ballast._connection import Connection
from ballast._errors import Error, invalid
from ballast._program import TOKENS, Program
from ballast._tensors import Array

if TYPE_CHECKING:
    from ballast._workspace import Workspace


@dataclass(frozen=True)
class Loop:
    """Has the server take further steps by itself, each where the last one ended.

    Attributes:
        steps: The most, with the first.
        feed: From an output's name to that of the input which it becomes.
        stop_output, stop_values: A workspace stops once this I32 output has one of these values.
    """

    steps: int
    feed: Mapping[str, str] = field(default_factory=dict)
    stop_output: str | None = None
    stop_values: Collection[int] = ()


class Step(NamedTuple):
    """What one step did. Workspaces go by their indices."""

    stepped: Sequence[int]
    outputs: dict[str, Array]
    """The rows of those that stepped, one after another."""
    failures: dict[int, Error]
    """These are left as they were, and take no further step."""


def run_steps(
    program: Program,
    workspaces: Sequence[Workspace],
    inputs: Mapping[str, Array],
    *,
    lengths: Sequence[int] | None = None,
    loop: Loop | None = None,
) -> Generator[Step, None, None]:
    """Runs `program` in all of `workspaces` with one request, and yields each step as it comes.

    The workspaces are on one device. Each gets one sequence of the inputs, which `lengths` divides
    as in `run`; by default each has one token, or a lone workspace has them all.

    The server may be ahead of what has been yielded. Closing the iterator, or another call on one
    of the workspaces, ends the loop and takes those steps back. A server that drains ends it too.
    """
    if not workspaces:
        raise invalid("there is no workspace to step")
    if len({each._site() for each in workspaces}) > 1:
        raise invalid("workspaces that step together are on one device of one server")
    if lengths is None and len(workspaces) > 1:
        lengths = [1] * len(workspaces)
    return workspaces[0]._step_all(program, workspaces, inputs, lengths, loop or Loop(1))


def step_all(
    program: Program,
    workspaces: Sequence[Workspace],
    inputs: Mapping[str, Array],
    lengths: Sequence[int] | None,
    loop: Loop,
) -> Generator[Step, None, None]:
    """`run_steps`, for workspaces that are no more than their part on the server."""
    first = workspaces[0]
    connection, session = first._connection, first._session
    agreement = session.replicas.agreement
    names = _compute.weights_of(program) if agreement.concerns(connection) else Names()
    request = _compute.run_request(program, inputs, {"lengths": lengths, "device": first.device})
    request.header["options"]["timeout"] = session.timeout
    request.header["loop"] = {**vars(loop), "stop_values": list(loop.stop_values)}

    def receive(answers: Iterator[Answer]) -> Answer | None:
        return agreement.run(connection, names, lambda: next(answers, None), _version)

    def send(program_id: str) -> tuple[Generator[Answer, None, None], Answer | None]:
        are_ahead = [each._end_loop() for each in workspaces]
        ids, positions = [each.id for each in workspaces], [each.length for each in workspaces]
        outgoing = request.outgoing(
            program_id=program_id, workspaces=ids, positions=positions, rewinds=any(are_ahead)
        )
        answers = connection.replies(request.kind.__name__, outgoing)
        for each in workspaces:
            each._loop = answers
        return answers, receive(answers)

    def begin(_: Connection) -> tuple[Generator[Answer, None, None], Answer | None]:
        return _compute.with_program_id(connection, program, first.device, send)

    answers, answer = session.replicas.on_any(begin, connection)
    strides = _strides(request.appends, lengths, len(workspaces))
    with closing(answers):
        while answer is not None:
            header = answer[0]
            stepped, outputs = list(header.stepped), first._results(request, connection, answer)
            for index in stepped:
                workspaces[index]._length += strides[index]
            if not header.continues:
                for each in workspaces:
                    each._loop = None
                for index in stepped:
                    workspaces[index]._unanswered_step = False
            failures = {each.index: _errors.from_proto(each.error) for each in header.failures}
            yield (step := Step(stepped, outputs, failures))
            if header.continues and request.appends is not None:
                strides = _next_strides(program, loop, step, strides)
            answer = receive(answers) if header.continues else None


def rows_of_each(array: Array, lengths: Sequence[int]) -> list[Array]:
    """Divides an array that has equally many rows for each token, among sequences."""
    if len(lengths) == 1:
        return [array]
    starts = [0, *itertools.accumulate(lengths)]
    rows = [start * len(array) // max(starts[-1], 1) for start in starts]
    return [array[first:end] for first, end in itertools.pairwise(rows)]


def divided(
    outputs: Mapping[str, Array], lengths: Sequence[int], by_token: Collection[str]
) -> dict[str, list[Array]]:
    """Each output's rows for each sequence. All get equally many of one that is not `by_token`."""
    even = [1] * len(lengths)
    return {
        name: rows_of_each(array, lengths if name in by_token else even)
        for name, array in outputs.items()
    }


def _version(answer: Answer | None) -> str:
    return _compute.weights_version(answer) if answer else ""


def _strides(appends: int | None, lengths: Sequence[int] | None, count: int) -> Sequence[int]:
    """The tokens that the first step adds to each workspace's caches."""
    return [0] * count if appends is None else [appends] if lengths is None else lengths


def _next_strides(program: Program, loop: Loop, step: Step, last: Sequence[int]) -> Sequence[int]:
    """A fed output's rows are the next step's tokens: as many as before, or as many for each."""
    for output, name in loop.feed.items():
        if program._inputs[name].shape[:1] == (TOKENS,):
            rows = len(step.outputs[output])
            if rows != sum(last[index] for index in step.stepped):
                return [rows // len(step.stepped)] * len(last)
    return last
