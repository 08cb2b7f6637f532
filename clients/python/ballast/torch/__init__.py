"""Runs PyTorch modules on a server. It needs the `torch` extra."""

from ballast.torch._offload import RemoteLinear, offload

__all__ = ["RemoteLinear", "offload"]
