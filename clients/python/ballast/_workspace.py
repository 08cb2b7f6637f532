"""A client's state on one device of one server."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Generator, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

import grpc
from google.protobuf.message import Message

from ballast import _fork, _records
from ballast._channel import Answer
from ballast._compute import Compute, Request, declare, inline_request
from ballast._connection import Connection
from ballast._errors import Error, UnansweredError, WorkspaceLostError, is_transient
from ballast._op import Kept, Operand, Options
from ballast._program import Program
from ballast._stepping import Loop, Step, step_all
from ballast._tensors import Array
from ballast.v1 import compute_pb2

_Response = TypeVar("_Response", bound=Message)

Created: TypeAlias = tuple[Connection, compute_pb2.Workspace]


@dataclass(frozen=True)
class ListedWorkspace:
    """Any client's workspace, on the server at `address`. `ballast.v1` describes the fields."""

    id: str
    address: str
    device: str
    length: int
    resident_bytes: int
    idle_seconds: float
    client: str
    abandoned: bool
    swapped_bytes: int


def listed(address: str, w: compute_pb2.ListedWorkspace) -> ListedWorkspace:
    idle = w.idle.ToTimedelta().total_seconds()
    return ListedWorkspace(
        w.id,
        address,
        w.device,
        w.length,
        w.resident_bytes,
        idle,
        w.client,
        w.abandoned,
        w.swapped_bytes,
    )


class Workspace(Compute):
    """KV caches and kept tensors. Get one from `Client.workspace`, and close it when done.

    It has the client's ops and `run`, which here may also use a `cache`, `keep` their results, and
    take `Kept` operands. Its calls run one at a time. Once it is lost, they raise
    `WorkspaceLostError`. It is also closed with its client, and when it is garbage-collected.

    Attributes:
        id: Whoever knows it may use the workspace.
        device: Such as "cuda:0".
    """

    def __init__(self, client: Compute, created: Created, create: Callable[[str], Created]) -> None:
        """`create` makes another on the device that it is given."""
        super().__init__(client._session)
        self._client = client  # Which would close the connection if it were collected.
        self._create = create
        self._lock = self._session.runtime.lock()
        self._closed = False
        self._adopt(*created)
        _fork.watch(self)

    def __enter__(self) -> Workspace:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def length(self) -> int:
        """The tokens in its KV caches, and so the position of the next step."""
        return self._length

    def info(self) -> _records.WorkspaceInfo:
        """Asks the server about it, which also restarts its idle timer."""
        request = compute_pb2.GetWorkspaceRequest(id=self.id)
        response = self._call(request, compute_pb2.GetWorkspaceResponse)
        return _records.workspace_info(response.workspace)

    def fork(self) -> Workspace:
        """Another with the same KV caches and kept tensors. They share memory until they differ."""
        request = compute_pb2.ForkWorkspaceRequest(id=self.id)
        with self._lock:
            self._connection.delete_unwanted()  # They may hold the place that this one needs.
            created = self._call(request, compute_pb2.ForkWorkspaceResponse).workspace
            self._connection.workspaces.add(created.id)
            branch = copy.copy(self)
            Workspace.__init__(branch, self._client, (self._connection, created), self._create)
            branch._length, branch._unanswered_step = self._length, self._unanswered_step
            branch._tokens, branch._filler = list(self._tokens), self._filler
        return branch

    def truncate(self, length: int) -> None:
        """Shortens the KV caches to `length` tokens."""
        with self._lock:
            self._truncate(length, ())
            self._length = length
            del self._tokens[length:]

    def keep(self, name: str, array: Array) -> Kept:
        """Sends `array`, to stay here under `name`."""
        kept: Kept = self._echo(array, {"keep": name})
        return kept

    def read(self, tensor: Kept | str) -> Array:
        """Downloads a kept tensor."""
        if isinstance(tensor, str):
            kind = self.info().tensors.get(tensor)
            if kind is None:
                message = f"the workspace keeps no tensor {tensor!r}"
                raise Error(grpc.StatusCode.NOT_FOUND, message, "tensor_not_found", tensor)
            tensor = Kept(tensor, kind.dtype, kind.shape)
        return self._echo(tensor, {})

    def drop(self, *tensors: Kept | str) -> None:
        """Frees kept tensors."""
        self._truncate(None, [t if isinstance(t, str) else t.name for t in tensors])

    def close(self) -> None:
        """Frees it. If the server cannot be reached, it is left to expire."""
        self._closed = True
        if self._connection.inherited:
            return
        try:
            request = compute_pb2.DeleteWorkspaceRequest(id=self.id)
            with suppress(WorkspaceLostError):
                self._connection.call(request, compute_pb2.DeleteWorkspaceResponse)
            self._connection.workspaces.discard(self.id)
        except Error as error:
            if not isinstance(error, UnansweredError) and not is_transient(error):
                raise

    def _after_fork(self) -> None:
        self._lock = self._session.runtime.lock()  # One of the parent's threads may have held it.

    def _adopt(self, connection: Connection, created: compute_pb2.Workspace) -> None:
        self.id = created.id
        self.device = created.device
        self._connection = connection
        self._length = 0
        self._unanswered_step = False  # The server's caches may be longer than `_length`.
        self._tokens: list[int] = []  # What a model has fed it, to feed again if it is lost.
        self._filler: tuple[object, int] = None, 0  # The variant and decoder that have read those.
        self._loop: Generator[Answer, None, None] | None = None  # Replies that are still to come.
        self._let_go = weakref.finalize(self, connection.let_go, self.id)

    def _reopen(self) -> None:
        """Becomes a new, empty workspace on its device of any replica, unless it was closed."""
        with self._lock:
            if self._closed:
                message = "the workspace was closed"
                raise WorkspaceLostError(
                    grpc.StatusCode.NOT_FOUND, message, "workspace_lost", self.id
                )
            created = self._create(self.device)
            self._let_go()
            self._adopt(*created)

    def _call(self, request: Message, response: type[_Response]) -> _Response:
        self._halt()
        return self._session.replicas.on_any(lambda c: c.call(request, response), self._connection)

    def _truncate(self, length: int | None, drop: Sequence[str]) -> None:
        request = compute_pb2.TruncateWorkspaceRequest(id=self.id, length=length, drop_tensors=drop)
        self._call(request, compute_pb2.TruncateWorkspaceResponse)

    def _echo(self, operand: Operand, options: Options) -> Array:
        """Runs a program with no ops, which moves a tensor to or from the workspace."""
        program = Program()
        program.output(tensor=declare(program, "tensor", operand))
        return self._execute(inline_request(program, {"tensor": operand}, options))["tensor"]

    def _site(self) -> Hashable:
        """Workspaces can step together if this is the same for all."""
        return self._connection, self.device

    def _step_all(
        self,
        program: Program,
        workspaces: Sequence[Workspace],
        inputs: Mapping[str, Array],
        lengths: Sequence[int] | None,
        loop: Loop,
    ) -> Generator[Step, None, None]:
        """`run_steps`, for workspaces of this one's site."""
        return step_all(program, workspaces, inputs, lengths, loop)

    def _end_loop(self) -> bool:
        """Returns whether the server may be ahead."""
        if self._loop is not None:
            self._connection.check_process()
            self._loop.close()
            self._loop, self._unanswered_step = None, True
        return self._unanswered_step

    def _halt(self) -> None:
        """Ends its loop, if it has one, and takes back the steps that nobody has seen."""
        if self._loop is not None:
            self._end_loop()
            self._truncate(self._length, ())

    def _step_back(self, length: int) -> object:
        """As if a loop had taken the steps past `length`, and ended. Returns that loop."""
        self._end_loop()
        ended: list[Answer] = []
        self._length, self._loop = length, (answer for answer in ended)
        return self._loop

    def _deliver(self, request: Request) -> tuple[Connection, Answer]:
        options = request.header["options"]
        options["workspace"] = self.id
        options["device"] = options["device"] or self.device
        with self._lock:
            self._halt()
            if request.appends is not None:
                request.header.setdefault("position", self._length)
            replicas = self._session.replicas
            reply = replicas.on_any(lambda _: self._attempt(request), self._connection)
            if request.appends is not None:
                self._length = request.header["position"] + request.appends
                self._unanswered_step = False
        return self._connection, reply

    def _attempt(self, request: Request) -> Answer:
        try:
            return self._send(request)
        except Error as error:
            if error.reason == "weight_not_found":
                self.info()  # After a restart both are gone, and the workspace matters more.
            ours = self._unanswered_step and request.header.get("position") == self._length
            if error.reason != "wrong_position" or not ours:
                raise
        self.truncate(self._length)  # The step did run, and its reply was lost. Take it back.
        return self._send(request)

    def _send(self, request: Request) -> Answer:
        try:
            return request.send(self._connection, self._session.replicas.agreement)
        except BaseException as error:
            if isinstance(error, Exception) and not isinstance(error, UnansweredError):
                raise
            self._unanswered_step |= request.appends is not None
            overwritten = request.reads & request.writes
            if overwritten and isinstance(error, Error):
                message = f"{error.message}; the call may have replaced {sorted(overwritten)}"
                raise Error(grpc.StatusCode.ABORTED, f"{message}, so it is not repeated") from error
            raise
