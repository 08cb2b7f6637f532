"""Runs PyTorch modules on a server. It needs the `torch` extra."""

from ballast.torch import _backend
from ballast.torch._compile import RemoteModule, compile
from ballast.torch._offload import LeftLocalWarning, offload
from ballast.torch._remote_linear import RemoteLinear

__all__ = ["LeftLocalWarning", "RemoteLinear", "RemoteModule", "compile", "offload"]

_backend.register()
