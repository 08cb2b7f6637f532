"""The client."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

import grpc

from ballast import _compute, _records
from ballast._channel import Answer
from ballast._compute import Compute, Request, Session
from ballast._connection import Connection
from ballast._errors import WorkspaceLostError, invalid
from ballast._program import Program
from ballast._replicas import Replicas
from ballast._route import Settings, Tls
from ballast._runtime import Runtime, Threads
from ballast._weights import Weights
from ballast._workspace import Created, ListedWorkspace, Workspace, listed
from ballast.v1 import compute_pb2, models_pb2, server_pb2

DEFAULT_TARGET = "127.0.0.1:50051"
DEFAULT_TIMEOUT = 300.0
DEFAULT_RETRY_FOR = 30.0

_T = TypeVar("_T")


class Client(Weights, Compute):
    """A connection to a server, or to several replicas. Any number of threads may share one.

    A pickled copy, token included, makes connections of its own.

    Args:
        target: "HOST:PORT" or "unix:PATH"; for replicas, a list of those or "dns:///HOST:PORT".
        token: A bearer token, if the server wants one.
        tls: True, or a `Tls` that names the certificates.
        timeout: Seconds to wait for an answer or, during a transfer, for progress.
        retry_for: Seconds to keep trying a server that is down or overloaded. One that has never
            answered gets three at most.
    """

    def __init__(
        self,
        target: str | Sequence[str] = DEFAULT_TARGET,
        *,
        token: str | None = None,
        tls: Tls | bool = False,
        timeout: float = DEFAULT_TIMEOUT,
        retry_for: float = DEFAULT_RETRY_FOR,
    ) -> None:
        if not 0 < timeout < math.inf:
            raise invalid(f"timeout is {timeout}, not a positive number of seconds")
        if token and not (token.isascii() and token.isprintable()):
            raise invalid("the token has a line break, or another character that is not plain text")
        settings = Settings(token, Tls() if tls is True else tls or None, timeout)
        targets = [target] if isinstance(target, str) else list(target)
        self.__setstate__((targets, settings, retry_for))

    def __getstate__(self) -> tuple[list[str], Settings, float]:
        return self._state

    def __setstate__(self, state: tuple[list[str], Settings, float]) -> None:
        targets, settings, retry_for = self._state = state
        runtime = self._new_runtime()
        self._replicas = Replicas(runtime, targets, settings, retry_for)
        self._finalizer = weakref.finalize(self, runtime.clean_up, self._replicas.close)
        timeout = _compute.duration(settings.timeout)
        Compute.__init__(self, Session(runtime, self._replicas, timeout))

    def _new_runtime(self) -> Runtime:
        return Threads()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends its calls and connections, and closes the workspaces that it made. Weights stay."""
        if self._finalizer.detach():
            self._replicas.close()

    @property
    def last_reply(self) -> _records.Reply | None:
        """Where this thread's last successful computation ran, and how long it took."""
        return self._session.last_reply()

    def info(self) -> _records.ServerInfo:
        """The server's version, devices, memory and limits."""

        def attempt(connection: Connection) -> _records.ServerInfo:
            request = server_pb2.GetServerInfoRequest()
            response = connection.call(request, server_pb2.GetServerInfoResponse)
            return _records.server_info(connection.address, response)

        return self._replicas.on_any(attempt)

    def register(
        self, program: Program, *, device: str | None = None
    ) -> dict[str, _records.TensorType]:
        """Has the server check `program` now, not on its first run. Returns its outputs' types.

        A first dimension of -1 is the tokens axis, and -2 the sequences axis.
        """
        response = self._on_holder(program, lambda c: _compute.register(c, program, device))
        return _records.tensor_types(response.outputs)

    def publish(self, name: str, program: Program) -> _records.ModelInfo:
        """Serves `program`, which has no KV cache, as a model of the Open Inference Protocol.

        It goes to every replica, and lasts until the server stops.
        """
        request = models_pb2.PublishModelRequest(name=name, program=program._to_proto())
        done = self._replicas.on_all(lambda c: c.call(request, models_pb2.PublishModelResponse))
        return _records.model_info(done[0].model)

    def unpublish(self, name: str) -> None:
        request = models_pb2.UnpublishModelRequest(name=name)
        self._replicas.on_all(lambda c: c.call(request, models_pb2.UnpublishModelResponse))

    def published(self) -> list[_records.ModelInfo]:
        """The published models, by name."""
        request = models_pb2.ListModelsRequest()
        pages = self._replicas.on_any(lambda c: [*c.pages(request, models_pb2.ListModelsResponse)])
        return [_records.model_info(model) for page in pages for model in page.models]

    def workspace(
        self,
        program: Program | None = None,
        *,
        device: str | None = None,
        idle_timeout: float | None = None,
    ) -> Workspace:
        """Opens a workspace on `device`, or else on one that has the weights of `program`.

        It expires after `idle_timeout` seconds without use: by default and at most, the server's.
        """
        create = self._workspace_maker(program, idle_timeout)
        return Workspace(self, create(device), create)

    def workspaces(self) -> list[ListedWorkspace]:
        """Every client's workspaces, on every replica. It needs the `manage` role."""

        def attempt(connection: Connection) -> list[ListedWorkspace]:
            request = compute_pb2.ListWorkspacesRequest()
            pages = connection.pages(request, compute_pb2.ListWorkspacesResponse)
            found = (workspace for page in pages for workspace in page.workspaces)
            return [listed(connection.address, each) for each in found]

        return [workspace for part in self._replicas.on_all(attempt) for workspace in part]

    def close_workspace(self, id: str) -> None:
        """Frees any client's workspace, whose next call then raises `WorkspaceLostError`."""
        request = compute_pb2.DeleteWorkspaceRequest(id=id)

        def attempt(connection: Connection) -> bool:
            with suppress(WorkspaceLostError):
                connection.call(request, compute_pb2.DeleteWorkspaceResponse)
                return True
            return False

        if not any(self._replicas.on_all(attempt)):
            message = f"there is no workspace {id!r}"
            raise WorkspaceLostError(grpc.StatusCode.NOT_FOUND, message, "workspace_lost", id)

    def _workspace_maker(
        self, program: Program | None, idle_timeout: float | None
    ) -> Callable[[str | None], Created]:
        idle = None if idle_timeout is None else _compute.duration(idle_timeout)

        def create(device: str | None) -> Created:
            request = compute_pb2.CreateWorkspaceRequest(device=device, idle_timeout=idle)
            return self._on_holder(program, lambda c: _create_workspace(c, request, program))

        return create

    def _on_holder(self, program: Program | None, attempt: Callable[[Connection], _T]) -> _T:
        """As `on_any`, for an attempt that only checks `program` against the weights."""
        agreement = self._replicas.agreement

        def checked(connection: Connection) -> _T:
            if program is None or not agreement.concerns(connection):
                return attempt(connection)
            names = _compute.weights_of(program)
            return agreement.run(connection, names, lambda: attempt(connection), lambda _: "")

        return self._replicas.on_any(checked)

    def _deliver(self, request: Request) -> tuple[Connection, Answer]:
        agreement = self._replicas.agreement
        return self._replicas.on_any(lambda c: (c, request.send(c, agreement)))


def _create_workspace(
    connection: Connection, request: compute_pb2.CreateWorkspaceRequest, program: Program | None
) -> Created:
    def create(program_id: str) -> Created:
        request.program_id = program_id
        workspace = connection.call(request, compute_pb2.CreateWorkspaceResponse).workspace
        connection.workspaces.add(workspace.id)
        return connection, workspace

    connection.delete_unwanted()  # They may hold the room that this one needs.
    if program is None:
        return create("")
    return _compute.with_program_id(connection, program, request.device, create)
