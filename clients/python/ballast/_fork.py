"""Keeps a forked child away from its parent's connections, and from a gRPC that it cannot use.

From grpcio 1.80 on, a child can open new channels. Earlier versions hang the child that tries, and
their fork handlers can crash the parent, so those are switched off and the child gets an error.
"""

from __future__ import annotations

import ctypes
import os
import weakref
from typing import Protocol

import grpc

from ballast._errors import Error

_SWITCH = "GRPC_ENABLE_FORK_SUPPORT"
_IS_OLD_GRPC = tuple(map(int, grpc.__version__.split(".")[:2])) < (1, 80)


class Inheritable(Protocol):
    def _after_fork(self) -> None:
        """Called in the child, which has one thread. It must not call gRPC, or take a lock."""


_watched: weakref.WeakSet[Inheritable] = weakref.WeakSet()
_grpc_owner: int | None = None  # The only process that can use gRPC, if no child can.


def watch(inheritable: Inheritable) -> None:
    _watched.add(inheritable)


def never_free(inherited: object) -> None:
    """Not even at exit: freeing a gRPC call cancels it, on a socket that the parent still uses."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


def prepare_grpc() -> None:
    """To be called before a channel is opened. Raises `Error` if this process cannot have one."""
    global _grpc_owner
    if _grpc_owner not in (None, os.getpid()):
        raise Error(
            grpc.StatusCode.FAILED_PRECONDITION,
            "gRPC cannot connect in a process that was forked from one with a Client. Start it "
            f'with "spawn", or use grpcio 1.80 or newer without {_SWITCH}=0',
            "forked",
        )
    if _IS_OLD_GRPC:
        os.environ.setdefault(_SWITCH, "0")
    if _IS_OLD_GRPC or os.environ.get(_SWITCH, "").lower() in ("0", "f", "false", "n", "no"):
        _grpc_owner = os.getpid()


def _in_child() -> None:
    for inheritable in list(_watched):
        inheritable._after_fork()


if hasattr(os, "register_at_fork"):  # Windows cannot fork.
    os.register_at_fork(after_in_child=_in_child)
