"""Starting, being ready, draining and failing."""

import re
import signal
import subprocess
import types

import numpy as np
import pytest

import ballast
import stock
from ballast import _gguf
from ballast.v1 import error_pb2
from ballast.v1.compute_pb2 import CreateWorkspaceRequest, LinearRequest
from ballast.v1.compute_pb2_grpc import ComputeServiceStub
from checks import eventually
from stock import NOT_SERVING, SERVING, K, Stream, ends, http_status, linear, linear_header, refusal


@pytest.fixture
def model(tmp_path):
    _gguf.write(tmp_path / "m.gguf", {"ones": np.ones((K, K), np.float32)})
    return tmp_path / "m.gguf"


def test_log_lines_have_a_time_and_a_level(start_server):
    server = start_server()
    assert server.stop(signal.SIGINT) == 0
    for line in server.log:
        assert re.match(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z INFO \S", line)


def test_health_knows_the_services(serve):
    _, channel = serve()
    assert stock.health(channel) == stock.health(channel, "ballast.v1.ComputeService") == SERVING
    with ends("NOT_FOUND"):
        stock.health(channel, "another.Service")


def test_preload_takes_prefixes_and_devices(start_server, model, monkeypatch):
    monkeypatch.chdir(model.parents[1])
    entries = f"m.gguf, a/={model},b/={model.parent.name}/m.gguf"
    both = "cpu:0,cpu:1"
    server = start_server(
        weights_root=model.parent, preload=entries, devices=both, preload_devices=both
    )
    with ballast.Client(server.address) as client:
        assert [w.name for w in client.weights()] == sorted(["a/ones", "b/ones", "ones"] * 2)


def test_failed_preload_is_a_failed_start(ballastd, model):
    assert "--weights_root" in refusal(ballastd, f"--preload={model}")
    assert "no.gguf" in refusal(ballastd, "--weights_root", model.parent, "--preload=no.gguf")


def test_failed_self_test_is_a_failed_start(faults):
    faults.begin("idle")
    assert "self-test" in refusal(faults.binary)


@pytest.fixture
def preloading(faults, model, connect):
    """A server that is held in its preload."""
    faults.begin("hold_load")
    flags = ["--listen=127.0.0.1:0", "--metrics_listen=127.0.0.1:0", "--devices=cpu"]
    flags += [f"--weights_root={model.parent}", f"--preload={model}"]
    with subprocess.Popen([faults.binary, *flags], stderr=subprocess.PIPE, text=True) as process:
        found = (re.search(r"(?:listening|metrics) on (\S+)", line) for line in process.stderr)
        addresses = (match[1] for match in found if match)
        channel = connect(types.SimpleNamespace(address=next(addresses)))
        faults.await_holding()
        yield process, channel, next(addresses)
        process.kill()


def test_ready_only_after_preload(preloading, faults):
    _, channel, http = preloading
    watch = stock.watch_health(channel)
    assert next(watch) == stock.health(channel) == NOT_SERVING
    assert (http_status(http, "/healthz"), http_status(http, "/readyz")) == (200, 503)
    early = Stream(channel)
    early.send(linear())
    faults.end("hold_load")
    assert next(watch) == SERVING
    assert http_status(http, "/readyz") == 200
    early.expect_sums()


def test_sigterm_during_preload_is_a_clean_exit(preloading, faults):
    process, _, _ = preloading
    process.terminate()
    assert any("draining" in line for line in process.stderr)
    faults.end("hold_load")
    assert "ready" not in process.stderr.read()
    assert process.wait() == 0


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
@pytest.mark.parametrize("flag", ["--listen", "--metrics_listen"])
def test_port_in_use_is_an_error(start_server, ballastd, flag, host):
    first = start_server()
    taken = first.address if flag == "--listen" else first.metrics_address
    message = refusal(ballastd, flag, taken.replace("127.0.0.1", host))
    assert f"{flag}: cannot listen" in message and "in use" in message


def test_unix_socket_is_not_stolen_but_a_dead_ones_is_reused(serve, ballastd, tmp_path):
    address = f"unix:{tmp_path}/s"
    server, channel = serve(listen=address)
    assert "in use" in refusal(ballastd, "--listen", address)
    Stream(channel).works()
    server.stop(signal.SIGKILL)
    Stream(serve(listen=address)[1]).works()


def test_drain_finishes_current_requests_and_ends_open_streams(serve_faulty, faults):
    server, channel = serve_faulty()
    idle, running, arriving = (Stream(channel).works() for _ in range(3))
    watch = stock.watch_health(channel)
    assert next(watch) == SERVING
    arriving.send(LinearRequest(header=linear_header(8192), more=True))
    eventually(lambda: server.metrics().total("ballast_inflight_bytes") >= 1 << 20)
    faults.begin("hold_compute")
    running.send(linear(), linear())
    faults.await_holding()

    server.process.terminate()
    assert next(watch) == NOT_SERVING
    assert http_status(server.metrics_address, "/readyz") == 503
    assert http_status(server.metrics_address, "/healthz") == 200
    for stream in (idle, Stream(channel)):
        with ends("UNAVAILABLE", "shutting down"):
            stream.reply()
    faults.end("hold_compute")
    arriving.send(LinearRequest(data=linear(8192).data))
    for stream, rows in ((running, 1), (arriving, 8192)):
        stream.expect_sums(rows)
        with ends("UNAVAILABLE", "not run"):
            stream.reply()
    assert server.process.wait(30) == 0


@pytest.mark.parametrize("impatient", [False, True])
def test_drain_ends_at_its_deadline_or_a_second_signal(serve, impatient):
    server, channel = serve(drain_timeout="1h" if impatient else "300ms", stall_timeout="1h")
    stream = Stream(channel)
    stream.send(LinearRequest(header=linear_header(), more=True))
    eventually(lambda: server.metrics().total("ballast_inflight_bytes"))
    if impatient:
        server.process.terminate()
        eventually(lambda: "draining" in server.log[-1])
    assert server.stop() == 0
    assert "cancelling 1 calls" in "\n".join(server.log)


def test_hung_device_cannot_keep_the_server_from_exiting(serve_faulty, faults):
    server, channel = serve_faulty(drain_timeout="100ms")
    faults.begin("hold_compute")
    stream = Stream(channel)
    stream.send(linear())
    faults.await_holding()
    assert server.stop() == 1
    assert "still running" in server.log[-1]


def test_out_of_device_memory_fails_one_request(serve_faulty, faults):
    _, channel = serve_faulty()
    faults.begin("no_memory")
    with ends("RESOURCE_EXHAUSTED"):
        stock.upload_ones(channel)
    faults.end("no_memory")
    assert stock.health(channel) == SERVING
    Stream(channel).works()


def test_sticky_error_fails_work_then_health_then_the_process(serve_faulty, faults):
    server, channel = serve_faulty()
    watch = stock.watch_health(channel)
    assert next(watch) == SERVING
    faults.begin("hold_compute")
    stream = Stream(channel)
    stream.send(linear())
    faults.await_holding()
    faults.begin("dead")
    assert stream.error("UNAVAILABLE").reason == error_pb2.ERROR_REASON_DEVICE_FAILED
    assert next(watch) == NOT_SERVING
    assert http_status(server.metrics_address, "/healthz") == 503
    assert server.process.wait(30) == 1
    eventually(lambda: any("ERROR an illegal address" in line for line in server.log))


def compute(channel):
    with ends("UNAVAILABLE"):
        Stream(channel).works()


def upload(channel):
    with ends("UNAVAILABLE"):
        stock.upload_ones(channel)


def let_a_workspace_expire(channel):
    created = ComputeServiceStub(channel).CreateWorkspace(CreateWorkspaceRequest())
    request = linear(workspace=created.workspace.id)
    request.header.keep = "kept"
    stream = Stream(channel)
    stream.send(request)
    assert not stream.reply()[0].HasField("error")


@pytest.mark.parametrize(
    ("fault", "work"),
    [("hold_compute", compute), ("hold_load", upload), ("hold_free", let_a_workspace_expire)],
)
def test_device_that_never_answers_fails_health_then_the_process(serve_faulty, faults, fault, work):
    server, channel = serve_faulty(device_timeout="1s", workspace_idle_timeout="2s")
    watch = stock.watch_health(channel)
    assert next(watch) == SERVING
    faults.begin(fault)
    work(channel)
    assert next(watch) == NOT_SERVING
    assert server.process.wait(30) == 1
    eventually(lambda: any("--device_timeout" in line for line in server.log))


def test_device_that_fails_while_idle_is_noticed(serve_faulty, faults):
    server, _ = serve_faulty()
    faults.begin("dead")
    assert server.process.wait(30) == 1
