"""Overload gets a quick refusal, and a client that misbehaves holds nothing for long."""

import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import grpc
import pytest

import stock
from ballast.v1 import error_pb2
from ballast.v1 import weights_pb2 as weights
from ballast.v1.compute_pb2 import LinearRequest
from ballast.v1.weights_pb2_grpc import WeightServiceStub
from checks import eventually
from stock import MIB_ROWS, SERVING, Stream, ends, f32, gauge_is, half_sent, linear, linear_header

HEAP_ALIGNMENT = 64 << 20  # glibc's.


def test_640_open_streams_are_within_the_defaults(serve):
    server, channel = serve()
    streams = [Stream(channel) for _ in range(640)]
    for stream in streams:
        stream.send(linear())
    for stream in streams:
        stream.expect_sums()
    gauge_is(server, "streams", 640)
    assert server.stop() == 0


def test_threads_share_a_few_heaps_however_many_cores_there_are(serve, monkeypatch):
    monkeypatch.setenv("MALLOC_ARENA_TEST", "1000")  # As on a host with 125 cores.
    server, channel = serve()
    _streams = [Stream(channel).works() for _ in range(100)]
    rows = map(str.split, Path(f"/proc/{server.process.pid}/maps").read_text().splitlines())
    starts = [int(span.split("-")[0], 16) for span, access, *_ in rows if access == "rw-p"]
    assert sum(start % HEAP_ALIGNMENT == 0 for start in starts) < 25


def test_stream_limit_refuses_calls_but_not_probes(serve):
    server, channel = serve(max_streams=2)
    first, _ = half_sent(channel, MIB_ROWS), half_sent(channel, MIB_ROWS)
    gauge_is(server, "inflight_bytes", 2 << 20)
    with ends("RESOURCE_EXHAUSTED", "--max_streams") as caught:
        Stream(channel).works()
    error = error_pb2.Error.FromString(dict(caught.value.trailing_metadata())["ballast-error-bin"])
    assert error.reason == error_pb2.ERROR_REASON_OVERLOADED
    assert stock.health(channel) == SERVING
    assert stock.http_status(server.metrics_address, "/readyz") == 200
    first.call.cancel()
    gauge_is(server, "streams", 1)
    Stream(channel).works()


def test_probes_are_bounded_apart_from_work(serve):
    server, channel = serve(max_probe_streams=1)
    watch = stock.watch_health(channel)
    assert next(watch) == SERVING
    with ends("RESOURCE_EXHAUSTED", "--max_probe_streams"):
        stock.health(channel)
    Stream(channel).works()
    assert stock.http_status(server.metrics_address, "/healthz") == 200


def test_inflight_bytes_are_bounded_and_come_back(serve):
    server, channel = serve(max_inflight_bytes="4MiB")
    hog = half_sent(channel, 4 * MIB_ROWS)
    gauge_is(server, "inflight_bytes", 4 << 20)
    stream = Stream(channel)
    stream.send(linear())
    error = stream.error("RESOURCE_EXHAUSTED", "--max_inflight_bytes")
    assert error.reason == error_pb2.ERROR_REASON_OVERLOADED
    hog.call.cancel()
    gauge_is(server, "inflight_bytes", 0)
    stream.works()


def test_sizes_are_checked_before_anything_is_allocated(serve):
    _, channel = serve(max_header_bytes="1KiB", max_message_bytes="1MiB")
    stream = Stream(channel)
    stream.send(LinearRequest(header=linear_header(2**36)))
    stream.error("RESOURCE_EXHAUSTED", "8.0 TiB", "--max_request_bytes")
    with ends("RESOURCE_EXHAUSTED", "--max_header_bytes"):
        stream.send(linear(weight="w" * 2000))
        stream.reply()
    with ends("RESOURCE_EXHAUSTED", "--max_header_bytes"):
        WeightServiceStub(channel).GetWeight(weights.GetWeightRequest(name="w" * 2000))
    with ends("RESOURCE_EXHAUSTED", 1 << 20):
        stream = Stream(channel)
        stream.send(linear(2 * MIB_ROWS))
        stream.reply()
    Stream(channel).works()


def test_an_unknown_method_is_refused_by_name(serve):
    _, channel = serve()
    with ends("UNIMPLEMENTED", "/ballast.v1.ComputeService/Divide"):
        channel.unary_unary("/ballast.v1.ComputeService/Divide")(b"")
    Stream(channel).works()


def test_threads_go_when_their_calls_end(serve):
    server, channel = serve()
    threads = Path(f"/proc/{server.process.pid}/task")
    Stream(channel).works().call.cancel()
    before = len(list(threads.iterdir()))
    for stream in [Stream(channel).works() for _ in range(100)]:
        stream.call.cancel()
    eventually(lambda: len(list(threads.iterdir())) < before + 25)
    Stream(channel).works()


def test_compressed_messages_are_refused(serve):
    _, channel = serve()
    with ends("UNIMPLEMENTED", "gzip"):
        Stream(channel, compression=grpc.Compression.Gzip).works()


@pytest.fixture
def busy(serve_faulty, faults):
    """A server with room for one request in its queue, and a stream that holds its device."""
    server, channel = serve_faulty(max_queue=1)
    faults.begin("hold_compute")
    running = Stream(channel)
    running.send(linear())
    faults.await_holding()
    yield server, channel
    faults.end("hold_compute")
    running.expect_sums()
    Stream(channel).works()


def test_full_queue_refuses_at_once_and_cancelling_frees_a_place(busy):
    server, channel = busy
    queued, refused = Stream(channel), Stream(channel)
    queued.send(linear())
    gauge_is(server, "queue_depth", 1)
    refused.send(linear())
    assert refused.error("RESOURCE_EXHAUSTED").reason == error_pb2.ERROR_REASON_OVERLOADED
    queued.call.cancel()
    gauge_is(server, "queue_depth", 0)


def test_timeout_drops_queued_work(busy):
    server, channel = busy
    stream = Stream(channel)
    stream.send(linear(timeout={"nanos": 50_000_000}))
    stream.error("DEADLINE_EXCEEDED")
    gauge_is(server, "queue_depth", 0)


def test_stalled_request_blocks_nobody_and_is_ended(serve):
    server, channel = serve(stall_timeout="1s")
    stalled = half_sent(channel, MIB_ROWS)
    other = Stream(channel).works()
    with ends("DEADLINE_EXCEEDED", "--stall_timeout"):
        stalled.reply()
    gauge_is(server, "inflight_bytes", 0)
    other.works()  # Idle for as long, but between requests.


def test_trickle_counts_as_a_stall(serve):
    _, channel = serve(stall_timeout="500ms")
    stream = half_sent(channel, MIB_ROWS)

    def trickle_is_cut() -> bool:
        stream.send(LinearRequest(data=b"x", more=True))
        return stream.call.done()

    eventually(trickle_is_cut)
    assert stream.call.code() is grpc.StatusCode.DEADLINE_EXCEEDED


def test_slow_but_steady_request_is_not_a_stall(serve):
    _, channel = serve(stall_timeout="1s")
    stream = Stream(channel)
    stream.send(LinearRequest(header=linear_header(8 * 1024), more=True))
    for _ in range(8):
        time.sleep(0.2)
        stream.send(LinearRequest(data=linear(1024).data, more=True))
    stream.send(LinearRequest())
    stream.expect_sums(8 * 1024)


@pytest.mark.parametrize("how", ["stalls", "is cancelled"])
def test_upload_that_never_ends_leaves_nothing(serve, how):
    server, channel = serve(stall_timeout="1s" if how == "stalls" else "60s")
    before = server.metrics().total("ballast_resident_bytes", kind="weights")
    over = threading.Event()

    def every_byte_but_no_end():
        yield weights.UploadWeightRequest(header={"name": "w", "type": f32(4)}, data=bytes(16))
        over.wait()

    stub = WeightServiceStub(channel)
    call = stub.UploadWeight.future(every_byte_but_no_end())
    if how == "stalls":
        assert call.code() is grpc.StatusCode.DEADLINE_EXCEEDED
    else:
        eventually(
            lambda: server.metrics().total("ballast_resident_bytes", kind="weights") > before
        )
        call.cancel()
    over.set()
    gauge_is(server, "streams", 0)
    assert server.metrics().total("ballast_resident_bytes", kind="weights") == before
    with ends("NOT_FOUND"):
        stub.GetWeight(weights.GetWeightRequest(name="w"))


def test_client_that_never_reads_holds_no_weight_and_is_ended(serve, connect):
    server, channel = serve(stall_timeout="2s")
    stock.upload_ones(channel, 1024)
    deaf = Stream(connect(server, **{"http2.bdp_probe": 0}))
    deaf.send(linear(8192))  # Its reply is 32 MiB.
    eventually(lambda: server.metrics().total("ballast_requests_total", rpc="Linear") >= 1)
    selector = {"names": ["ones"]}
    WeightServiceStub(channel).DeleteWeights(weights.DeleteWeightsRequest(selector=selector))
    assert server.metrics().total("ballast_resident_bytes", kind="weights") == 0
    gauge_is(server, "streams", 0)
    gauge_is(server, "inflight_bytes", 0)


def test_frozen_client_is_found_by_keepalive(serve):
    server, _ = serve(keepalive_interval="1s")
    script = (
        "import grpc, queue, sys, time; channel = grpc.insecure_channel(sys.argv[1]);"
        "call = channel.stream_stream('/ballast.v1.ComputeService/Run')"
        "(iter(queue.Queue().get, None)); time.sleep(120)"
    )
    with subprocess.Popen([sys.executable, "-c", script, server.address]) as client:
        try:
            gauge_is(server, "streams", 1)
            client.send_signal(signal.SIGSTOP)
            gauge_is(server, "streams", 0)
        finally:
            client.kill()


def test_idle_stream_ends_unavailable(serve):
    server, channel = serve(stream_idle_timeout="500ms")
    stream = Stream(channel).works()
    with ends("UNAVAILABLE", "--stream_idle_timeout", "not run"):
        stream.reply()
    assert server.metrics().total("ballast_requests_total", code="UNAVAILABLE") == 0


def test_old_stream_answers_every_request_that_it_ran(serve):
    server, channel = serve(max_stream_age="500ms")
    stream = Stream(channel)
    stream.send(*[linear()] * 20)
    answered = 0
    with ends("UNAVAILABLE", "--max_stream_age"):
        while True:
            stream.send(linear())
            stream.expect_sums()
            answered += 1
    assert server.metrics().total("ballast_requests_total", rpc="Linear") == answered


def test_keepalive_pings_are_accepted_without_calls(serve, connect):
    # Scaled down from a client that pings every 20 s. gRPC's own default would close the connection
    # at the fourth ping, and so would a --min_ping_interval that was ignored.
    server, _ = serve(min_ping_interval="50ms")
    options = {"keepalive_permit_without_calls": 1, "http2.max_pings_without_data": 0}
    options |= {"keepalive_time_ms": 200, "http2.min_time_between_pings_ms": 100}
    channel = connect(server, **options)
    assert stock.health(channel) == SERVING
    states = []
    channel.subscribe(states.append)
    time.sleep(5)
    channel.unsubscribe(states.append)
    assert states == [grpc.ChannelConnectivity.READY]
