"""The client for asyncio. It has the methods of `ballast.Client`, awaited."""

from ballast.aio._client import Client, Workspace

__all__ = ["Client", "Workspace"]
