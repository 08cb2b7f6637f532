"""Connections are bounded, idle ones lock nobody out, and every kind of address is served."""

import resource
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack

import grpc
import pytest

import stock
from ballast._launch import Server
from checks import eventually
from stock import MIB_ROWS, NOT_SERVING, SERVING, Stream, ends, gauge_is, half_sent


@pytest.fixture
def dial() -> Iterator[Callable[[str], socket.socket]]:
    """Opens a plain TCP connection to HOST:PORT."""
    with ExitStack() as stack:
        yield lambda address: stack.enter_context(socket.create_connection(address.split(":")))


@pytest.fixture
def cramped(ballastd, tmp_path) -> Iterator[Server]:
    """A server that may open 256 files."""
    script = tmp_path / "cramped"
    script.write_text(f'#!/bin/sh\nulimit -n 256\nexec "{ballastd}" "$@"\n')
    script.chmod(0o755)
    with Server(script, devices="cpu") as server:
        yield server


def has_ipv6() -> bool:
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@pytest.mark.parametrize("port", ["address", "metrics_address"])
def test_more_silent_connections_than_descriptors_lock_nobody_out(cramped, connect, dial, port):
    channel = connect(cramped)
    stock.upload_ones(channel)
    earlier = Stream(channel).works()
    silent = [dial(getattr(cramped, port)) for _ in range(300)]
    for _ in ("while they are open", "after they have closed"):
        Stream(connect(cramped)).works()
        earlier.works()
        assert stock.http_status(cramped.metrics_address, "/readyz") == 200
        assert cramped.metrics().total("ballast_connections") <= 128
        for connection in silent:
            connection.close()
    gauge_is(cramped, "connections", 3)


@pytest.mark.parametrize("listen", ["127.0.0.1:0", "[::]:0", "[::1]:0", "unix:{}/socket"])
def test_idle_connection_makes_way_and_a_busy_one_does_not(serve, connect, tmp_path, listen):
    if "[" in listen and not has_ipv6():
        pytest.skip("this machine has no IPv6")
    server, channel = serve(max_connections=2, listen=listen.format(tmp_path))
    server.address = server.address.replace("[::]", "127.0.0.1")
    busy = half_sent(channel, MIB_ROWS)
    gauge_is(server, "inflight_bytes", 1 << 20)
    idle = Stream(connect(server)).works()
    newcomers = []

    def gets_in() -> bool:  # The server may not yet count the reply that it has sent as done.
        newcomers.append(stream := half_sent(connect(server), MIB_ROWS))
        inflight = "ballast_inflight_bytes"
        eventually(lambda: stream.call.done() or server.metrics().total(inflight) == 2 << 20)
        return not stream.call.done()

    eventually(gets_in)
    with ends("UNAVAILABLE"):
        idle.reply()
    with ends("UNAVAILABLE"):
        Stream(connect(server)).works()
    assert not busy.call.done() and not newcomers[-1].call.done()


def test_server_that_cannot_accept_is_not_ready_and_recovers(serve, connect, dial):
    server, channel = serve()
    _keeps_the_connection = half_sent(channel, MIB_ROWS)
    gauge_is(server, "inflight_bytes", 1 << 20)
    limits = resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    dial(server.address)
    eventually(lambda: stock.health(channel) == NOT_SERVING)
    Stream(channel).works()
    resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, limits)
    eventually(lambda: stock.health(channel) == SERVING)
    Stream(connect(server)).works()


@pytest.mark.parametrize("every_interface", [":0", "0.0.0.0:0", "[::]:0"])
def test_every_interface_means_both_kinds_of_address(start_server, every_interface):
    server = start_server(listen=every_interface, metrics_listen=every_interface)
    port, http_port = (a.rpartition(":")[2] for a in (server.address, server.metrics_address))
    for host in ["127.0.0.1", "[::1]"] if has_ipv6() else ["127.0.0.1"]:
        assert stock.http_status(f"{host}:{http_port}", "/readyz") == 200
        with grpc.insecure_channel(f"{host}:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
            assert stock.health(channel) == SERVING


def test_http_request_without_an_end_is_cut_off(start_server, dial):
    server = start_server()
    endless = dial(server.metrics_address)
    endless.settimeout(30)
    with pytest.raises(ConnectionError):
        endless.sendall(b"GET /")
        for _ in range(1000):
            endless.sendall(b"x" * (1 << 20))
    assert stock.http_status(server.metrics_address, "/healthz") == 200
