"""The exceptions that calls raise."""

from __future__ import annotations

from typing import Any

import grpc

from ballast.v1 import error_pb2

TRAILER = "ballast-error-bin"

_CODES = {code.value[0]: code for code in grpc.StatusCode}
_REASONS = {
    number: name.removeprefix("ERROR_REASON_").lower()
    for name, number in error_pb2.ErrorReason.items()
    if number != error_pb2.ERROR_REASON_UNSPECIFIED
}
_CONNECTION_FAILURES = {
    "Connection refused": "connection refused. Is ballastd running there?",
    "No such file or directory": "there is no such socket. Is ballastd running there?",
    "WRONG_VERSION_NUMBER": "TLS was asked for, but the server does not speak it",
}


class Error(Exception):
    """A failed call.

    Attributes:
        code: The gRPC status code.
        message: For people.
        reason: For programs: an `ErrorReason` such as "weight_not_found", or "".
        subject: The weight, program, workspace, tensor or device that the reason is about.
    """

    def __init__(
        self, code: grpc.StatusCode, message: str, reason: str = "", subject: str = ""
    ) -> None:
        super().__init__(code, message, reason, subject)
        self.code = code
        self.message = message
        self.reason = reason
        self.subject = subject

    def __str__(self) -> str:
        return f"{self.code.name}: {self.message}"


class WorkspaceLostError(Error):
    """The workspace was closed, it expired, or its server restarted. Start over in a new one."""


class UnansweredError(Error):
    """The call broke off without a word from the server, which may or may not have run it."""


def invalid(message: str) -> Error:
    return Error(grpc.StatusCode.INVALID_ARGUMENT, message)


def is_transient(error: Error) -> bool:
    """Whether the same call may succeed after a pause."""
    if error.code is grpc.StatusCode.CANCELLED:  # As a server that is shutting down ends calls.
        return isinstance(error, UnansweredError)
    return error.code is grpc.StatusCode.UNAVAILABLE or error.reason == "overloaded"


def from_proto(error: error_pb2.Error) -> Error:
    code = _CODES.get(error.code, grpc.StatusCode.UNKNOWN)
    reason = _REASONS.get(error.reason, "")
    kind = WorkspaceLostError if reason == "workspace_lost" else Error
    return kind(code, error.message, reason, error.subject)


def from_call(call: Any, address: str) -> Error:
    """The error that a finished gRPC call ended with."""
    for key, value in call.trailing_metadata() or ():
        if key == TRAILER:
            return from_proto(error_pb2.Error.FromString(value))
    return UnansweredError(call.code(), f"{address}: {_plainly(call.details() or '')}")


def _plainly(details: str) -> str:
    """gRPC's account of a failure, with the commonest ones put in a user's terms."""
    if details.startswith("failed to connect"):
        for symptom, meaning in _CONNECTION_FAILURES.items():
            if symptom in details:
                return meaning
    return details
