"""Runs many independent requests, and sends each before the one before it is answered."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import grpc

from ballast import _compute
from ballast._client import Client
from ballast._errors import Error
from ballast._framing import Outgoing
from ballast._program import Program
from ballast._tensors import Array


class Run(NamedTuple):
    """Its program has no cache, and is bound to its weights, so every replica answers alike."""

    program: Program
    inputs: Mapping[str, Any]
    lengths: Sequence[int] | None
    device: str | None


def run_all(
    client: Client, runs: Iterable[Run], run_alone: Callable[[Run], dict[str, Array]]
) -> Generator[dict[str, Array], None, None]:
    """The outputs of each, in order. The next run is made while the server works on the last.

    After trouble, `run_alone` gets those that are unanswered, and recovers or raises the error.
    """
    source = iter(runs)
    unanswered: deque[tuple[Run, _compute.Request]] = deque()
    source_failed = False

    def outgoing(first: Run) -> Iterator[Outgoing]:
        nonlocal source_failed
        try:
            for run in itertools.chain([first], source):
                if run is not first:
                    unanswered.append((run, _request(client, run)))
                yield unanswered[-1][1].outgoing(program_id=run.program._id)
        except Error:
            source_failed = True
            raise

    for first in source:
        if not first.program._id:
            yield run_alone(first)
            continue
        unanswered.append((first, _request(client, first)))
        try:
            connection = client._session.replicas.on_any(lambda chosen: chosen)
            with closing(connection.pipeline("RunRequest", outgoing(first))) as answers:
                for answer in answers:
                    yield client._results(unanswered.popleft()[1], connection, answer)
        except Error as error:
            if source_failed or error.code is grpc.StatusCode.DEADLINE_EXCEEDED:
                raise
        while unanswered:
            yield run_alone(unanswered.popleft()[0])


def _request(client: Client, run: Run) -> _compute.Request:
    request = _compute.run_request(
        run.program, run.inputs, {"lengths": run.lengths, "device": run.device}
    )
    request.header["options"]["timeout"] = client._session.timeout
    return request
