"""The client for asyncio. It has the methods of `ballast.Client`, awaited."""

from ballast.aio import models
from ballast.aio._client import Client, Workspace
from ballast.aio._items import run_steps

__all__ = ["Client", "Workspace", "models", "run_steps"]
