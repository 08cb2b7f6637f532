"""How to reach one server: gRPC's options, credentials and metadata."""

from __future__ import annotations

import os
import urllib.request
from dataclasses import dataclass, field
from pathlib import Path

import grpc

from ballast._errors import invalid

_CHANNEL_OPTIONS: list[tuple[str, object]] = [
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.enable_retries", 0),
    # A connection of its own: clients that share one wait for each other's large messages.
    ("grpc.use_local_subchannel_pool", 1),
]


@dataclass(frozen=True)
class Tls:
    """PEM files for TLS.

    Attributes:
        ca: The authorities that the server's certificate is checked against; by default the usual.
        cert, key: The client's own certificate, for mutual TLS.
        server_name: The name to expect in the server's certificate, if not the target's host.
    """

    ca: str | os.PathLike[str] | None = None
    cert: str | os.PathLike[str] | None = None
    key: str | os.PathLike[str] | None = None
    server_name: str | None = None


@dataclass(frozen=True)
class Settings:
    token: str | None = field(repr=False)
    tls: Tls | None
    timeout: float


class Route:
    def __init__(self, address: str, settings: Settings, client_id: str, host: str | None) -> None:
        """`host` is the name that `address` was resolved from, if it was."""
        self.address = address
        bearer = [("authorization", f"Bearer {settings.token}")] if settings.token else []
        self.metadata = (("ballast-client-id", client_id), *bearer)
        self.options = list(_CHANNEL_OPTIONS)
        if _is_exempt_from_proxy(address, host):
            self.options.append(("grpc.enable_http_proxy", 0))
        self.credentials = _credentials(settings.tls) if settings.tls else None
        if settings.tls and (name := settings.tls.server_name or host):
            self.options.append(("grpc.ssl_target_name_override", name))


def _credentials(tls: Tls) -> grpc.ChannelCredentials:
    if (tls.cert is None) != (tls.key is None):
        raise invalid("mutual TLS takes both a certificate and its key")
    files = (Path(path).read_bytes() if path else None for path in (tls.ca, tls.key, tls.cert))
    return grpc.ssl_channel_credentials(*files)


def _is_exempt_from_proxy(address: str, host: str | None) -> bool:
    """gRPC reads `no_proxy` too, but sees only the address that a name was resolved to."""
    listed = next(filter(None, map(os.environ.get, ("no_grpc_proxy", "no_proxy", "NO_PROXY"))), "")
    listed = listed.replace("*.", ".")
    name = f"{host}:{address.rpartition(':')[2]}" if host else address
    return bool(urllib.request.proxy_bypass_environment(name, {"no": listed}))  # type: ignore[attr-defined]
