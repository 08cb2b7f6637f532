"""Keeps a forked child away from its parent's connections, and from a gRPC that it cannot use.

From grpcio 1.81 on, a child can open new channels, if no thread was inside gRPC at the fork. An
open stream keeps one there, so idle streams are ended first. With earlier versions, a child that
uses gRPC at all can hang, or crash its parent. A child that cannot connect gets an error.
"""

from __future__ import annotations

import ctypes
import os
import weakref
from typing import Protocol

import grpc

from ballast._errors import Error

_SWITCH = "GRPC_ENABLE_FORK_SUPPORT"
_IS_OLD_GRPC = tuple(map(int, grpc.__version__.split(".")[:2])) < (1, 81)


class Inheritable(Protocol):
    def _after_fork(self) -> None:
        """Called in the child, which has one thread. It must not call gRPC, or take a lock."""


class GrpcUser(Protocol):
    def _before_fork(self) -> None:
        """Ends whatever keeps a thread inside gRPC and is not in use."""

    def _is_busy(self) -> bool:
        """Whether a thread may be inside gRPC on its behalf."""


_watched: weakref.WeakSet[Inheritable] = weakref.WeakSet()
_users: weakref.WeakSet[GrpcUser] = weakref.WeakSet()
_no_child_can_connect = False  # Known once a channel has been opened.
_obstacle = ""  # Why this process, a child, cannot use gRPC.


def watch(inheritable: Inheritable) -> None:
    _watched.add(inheritable)


def watch_calls(user: GrpcUser) -> None:
    _users.add(user)


def never_free(inherited: object) -> None:
    """Not even at exit: freeing a gRPC call cancels it, on a socket that the parent still uses."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


def prepare_grpc() -> None:
    """To be called before a channel is opened. Raises `Error` if this process cannot have one."""
    global _no_child_can_connect
    if _obstacle:
        message = f'gRPC cannot connect in a process that was forked {_obstacle}, or use "spawn"'
        raise Error(grpc.StatusCode.FAILED_PRECONDITION, message, "forked")
    if _IS_OLD_GRPC:
        os.environ.setdefault(_SWITCH, "0")  # Its fork handlers would be risk for no gain.
    if _IS_OLD_GRPC or os.environ.get(_SWITCH, "").lower() in ("0", "f", "false", "n", "no"):
        _no_child_can_connect = True


def _in_parent() -> None:
    if not _no_child_can_connect:
        for user in list(_users):
            user._before_fork()


def _in_child() -> None:
    global _obstacle
    if _no_child_can_connect:
        _obstacle = f"from one with a Client. Install grpcio 1.81 or newer, without {_SWITCH}=0"
    elif any(user._is_busy() for user in _users):
        _obstacle = "while a call was under way. Fork between calls"
    _users.clear()
    for inheritable in list(_watched):
        inheritable._after_fork()


if hasattr(os, "register_at_fork"):  # Windows cannot fork.
    os.register_at_fork(before=_in_parent, after_in_child=_in_child)
