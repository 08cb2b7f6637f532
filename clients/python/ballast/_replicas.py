"""The servers behind a client: which one a call goes to, and what happens when it fails."""

from __future__ import annotations

import itertools
import random
import secrets
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

import grpc

from ballast import _fork
from ballast._agreement import Agreement
from ballast._connection import Connection
from ballast._errors import Error, invalid, is_transient
from ballast._route import Settings
from ballast._runtime import Runtime
from ballast.v1 import weights_pb2

_T = TypeVar("_T")

_DNS_SCHEME = "dns:///"
_RESOLVE_EVERY_SECONDS = 5.0
_AVOID_FOR_SECONDS = 2.0  # How long a replica that failed goes to the back of the line.
_FIRST_CONTACT_SECONDS = 3.0  # A server that never answered is more likely a wrong address.
_FIRST_PAUSE_SECONDS = 0.02
_LONGEST_PAUSE_SECONDS = 1.0


def _dns_name(target: str) -> tuple[str, str] | None:
    """The host and port of a target that stands for all of its host's addresses."""
    if not target or target.startswith(("http://", "https://", "grpc://")):
        raise invalid(f"target {target!r} is not HOST:PORT, unix:PATH or {_DNS_SCHEME}HOST:PORT")
    if not target.startswith(_DNS_SCHEME):
        return None
    host, _, port = target.removeprefix(_DNS_SCHEME).rpartition(":")
    if not host or not port.isdigit():
        raise invalid(f"target {target!r} is not {_DNS_SCHEME}HOST:PORT")
    return host, port


def _resolve(runtime: Runtime, host: str, port: str) -> dict[str, str | None]:
    """The addresses of `host`, each with that name."""
    found = runtime.resolve(host.strip("[]"), port)
    # One family only, or a dual-stack replica would count twice.
    v4 = [f"{entry[4][0]}:{port}" for entry in found if entry[0] == socket.AF_INET]
    return dict.fromkeys(sorted(v4 or [f"[{entry[4][0]}]:{port}" for entry in found]), host)


class _Backoff:
    def __init__(self, runtime: Runtime, patience: float) -> None:
        self._runtime = runtime
        self._give_up = time.monotonic() + patience
        self._pause = 0.0

    def wait(self) -> bool:
        """Pauses before another attempt, or returns False if it is time to give up.

        One more attempt is always allowed, at once: it reopens a connection that has broken.
        """
        if self._pause:
            left = self._give_up - time.monotonic()
            if left <= 0:
                return False
            self._runtime.sleep(min(random.uniform(self._pause / 2, self._pause), left))
        self._pause = min(2 * self._pause or _FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS)
        return True


class Replicas:
    """Runs attempts, functions of a `Connection` that are safe to repeat, until they succeed."""

    def __init__(
        self, runtime: Runtime, targets: Sequence[str], settings: Settings, retry_for: float
    ) -> None:
        if not targets:
            raise invalid("a client needs at least one target")
        self._runtime = runtime
        self._settings = settings
        self._retry_for = retry_for
        self._closed = False
        self._names = {target: name for target in targets if (name := _dns_name(target))}
        self._addresses: dict[str, dict[str, str | None]] = {
            target: {} if target in self._names else {target: None} for target in targets
        }
        self._start()
        self._connect()
        _fork.watch(self)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for connection in self._opened.values():
                connection.close()

    def _after_fork(self) -> None:
        """The child is a client of its own, which connects on its first call."""
        self._start()

    def on_any(self, attempt: Callable[[Connection], _T], only: Connection | None = None) -> _T:
        """Runs `attempt` on the next replica in turn, or `only` on that one.

        A replica that is down, is overloaded, or lacks a weight passes the call on to the next.
        """
        backoff = None
        while True:
            errors: list[Error] = []
            for connection in (only,) if only else self._line_up():
                try:
                    return attempt(connection)
                except Error as error:
                    if is_transient(error) and not self._closed:
                        self._failed_at[connection] = time.monotonic()
                    elif error.reason != "weight_not_found":
                        raise
                    errors.append(error)
            reasons = [error.reason for error in errors]
            # One that has the weight may only have lost its connection, so it gets its second try.
            settled = backoff is not None or not any(map(is_transient, errors))
            if "weight_not_found" in reasons and "overloaded" not in reasons and settled:
                raise errors[reasons.index("weight_not_found")]
            backoff = backoff or _Backoff(self._runtime, self._patience())
            if not backoff.wait():
                raise errors[-1] if errors else self._no_address()

    def on_all(self, attempt: Callable[[Connection], _T]) -> list[_T]:
        """Runs `attempt` on every replica. One's failure does not keep it from the others."""
        self.on_any(lambda _: None)  # Waits for DNS to name one.
        connections = self._current
        results: list[_T] = []
        errors: dict[str, Error] = {}
        for connection in sorted(connections, key=self._is_avoided):
            try:
                results.append(self.on_any(attempt, only=connection))
            except Error as error:
                errors[connection.address] = error
        if not results:
            raise next(iter(errors.values()), self._no_address())
        if errors:
            self.agreement.judge(self.agreement.survey(""))  # Learns who is now behind.
            first = next(iter(errors.values()))
            done = f"done on {len(results)} of {len(connections)} replicas"
            message = f"{done}, but not on {', '.join(errors)}: {first.message}"
            raise Error(first.code, message, first.reason, first.subject)
        return results

    def on_holder(self, name: str, attempt: Callable[[Connection], _T]) -> _T:
        """As `on_any`, for an attempt that reads a weight on which the replicas must agree."""
        return self.on_any(lambda c: self.agreement.run(c, frozenset([name]), lambda: attempt(c)))

    def listed(self, request: weights_pb2.ListWeightsRequest) -> list[weights_pb2.Weight]:
        """The weights that any replica has, by name and then device, if the replicas agree."""

        def attempt(connection: Connection) -> list[weights_pb2.Weight]:
            alone = not self.agreement.concerns(connection)
            survey = {} if alone else self.agreement.settle(request.prefix, connection)
            pages = connection.pages(request, weights_pb2.ListWeightsResponse)
            weights = [weight for page in pages for weight in page.weights]
            for holdings in survey.values():
                names = {weight.name for weight in weights}
                others = (weight for weight in holdings.weights if weight.name not in names)
                weights += (weight for weight in others if request.device in ("", weight.device))
            return sorted(weights, key=lambda weight: weight.name)

        return self.on_any(attempt)

    def delete(self, selector: weights_pb2.WeightSelector) -> int:
        """Deletes weights wherever they are, so a second try mends a replica that missed it."""
        several = len(self._line_up()) > 1
        names = frozenset(selector.names)
        survey = self.agreement.survey(names) if several and names else {}
        held = {connection: {w.name for w in of.weights} for connection, of in survey.items()}
        found = {name for of in held.values() for name in of}

        def attempt(connection: Connection) -> int:
            elsewhere = found - held.get(connection, found)
            request = weights_pb2.DeleteWeightsRequest(selector=selector, remember=several)
            request.selector.names[:] = [name for name in selector.names if name not in elsewhere]
            if elsewhere and not request.selector.names and not selector.HasField("prefix"):
                return 0
            return connection.call(request, weights_pb2.DeleteWeightsResponse).count

        return max(self.on_all(attempt))

    def _start(self) -> None:
        self._lock = self._runtime.lock()
        self._client_id = secrets.token_hex(16)
        self._current: list[Connection] = []
        # A replica that leaves DNS may be draining, and still have workspaces: it stays open
        # until it stops answering.
        self._opened: dict[str, Connection] = {}
        self._failed_at: dict[Connection, float] = {}
        self._turns = itertools.count(random.randrange(1 << 16))
        self._resolve_at = 0.0
        self.agreement = Agreement(self._runtime, lambda: self._current, self._retry_for)

    def _line_up(self) -> list[Connection]:
        if self._is_stale():
            self._refresh()
        connections = self._current
        if len(connections) <= 1:
            return connections
        turn = next(self._turns) % len(connections)
        return sorted(connections[turn:] + connections[:turn], key=self._is_avoided)

    def _is_avoided(self, connection: Connection) -> bool:
        failed_at = self._failed_at.get(connection)
        return failed_at is not None and time.monotonic() - failed_at < _AVOID_FOR_SECONDS

    def _patience(self) -> float:
        if any(connection.answered for connection in list(self._opened.values())):
            return self._retry_for
        return min(self._retry_for, _FIRST_CONTACT_SECONDS)

    def _refresh(self) -> None:
        with self._lock:
            if self._closed:
                return
            if self._is_stale():
                if self._resolve_at:  # After the first time, other calls need not wait for this.
                    self._resolve_at = time.monotonic() + _RESOLVE_EVERY_SECONDS
                for target, name in self._names.items():
                    with suppress(socket.gaierror):  # The last known addresses are the best guess.
                        self._addresses[target] = _resolve(self._runtime, *name)
                self._resolve_at = time.monotonic() + _RESOLVE_EVERY_SECONDS
            self._connect()

    def _is_stale(self) -> bool:
        return time.monotonic() >= self._resolve_at or not (self._current or self._opened)

    def _connect(self) -> None:
        hosts = {at: host for found in self._addresses.values() for at, host in found.items()}
        for at in hosts.keys() - self._opened.keys():
            settings, client_id = self._settings, self._client_id
            self._opened[at] = Connection(self._runtime, at, settings, client_id, hosts[at])
        self._current = [self._opened[address] for address in hosts]
        for address in self._opened.keys() - hosts.keys():
            if self._failed_at.pop(self._opened[address], None) is not None:
                self._opened.pop(address).close()

    def _no_address(self) -> Error:
        if self._closed:
            return Error(grpc.StatusCode.CANCELLED, "the client is closed")
        return Error(grpc.StatusCode.UNAVAILABLE, f"{', '.join(self._addresses)} has no address")
