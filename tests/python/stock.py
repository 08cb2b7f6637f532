"""Talks to a server through gRPC's generated stubs alone, with default limits and no retries."""

import queue
import subprocess
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from ballast._launch import Server
from ballast.v1 import compute_pb2, compute_pb2_grpc, error_pb2, weights_pb2, weights_pb2_grpc
from checks import eventually

F32 = "DATA_TYPE_F32"
K = 32  # The weight "ones" is [K, K], so that each output is the sum of its row of x.
MIB_ROWS = 1 << 20 >> 7
SERVING = health_pb2.HealthCheckResponse.SERVING
NOT_SERVING = health_pb2.HealthCheckResponse.NOT_SERVING


def connect(server: Server, credentials=None, **options: int) -> grpc.Channel:
    """A channel with a connection of its own. `options` are gRPC's, without the "grpc."."""
    named = [(f"grpc.{k}", v) for k, v in {"use_local_subchannel_pool": 1, **options}.items()]
    if credentials is None:
        return grpc.insecure_channel(server.address, named)
    return grpc.secure_channel(server.address, credentials, named)


def bearer(token: str) -> list[tuple[str, str]]:
    return [("authorization", f"Bearer {token}")]


def f32(*shape: int) -> dict:
    return {"dtype": F32, "shape": shape}


def upload_ones(channel: grpc.Channel, rows: int = K, **call) -> None:
    data = np.ones((rows, K), np.float32).tobytes()
    header = {"name": "ones", "type": f32(rows, K)}
    request = weights_pb2.UploadWeightRequest(header=header, data=data)
    weights_pb2_grpc.WeightServiceStub(channel).UploadWeight(iter([request]), **call)


def linear_header(rows: int = 1, weight: str = "ones", **options) -> dict:
    return {"options": options, "op": {"x": {"sent": f32(rows, K)}, "weight": weight}}


def linear(rows: int = 1, weight: str = "ones", **options) -> compute_pb2.LinearRequest:
    """A whole request, whose x is all ones."""
    data = np.ones((rows, K), np.float32).tobytes()
    return compute_pb2.LinearRequest(header=linear_header(rows, weight, **options), data=data)


class Stream:
    """An open compute stream."""

    def __init__(self, channel: grpc.Channel, method: str = "Linear", **call) -> None:
        self._requests: queue.SimpleQueue = queue.SimpleQueue()
        stub = compute_pb2_grpc.ComputeServiceStub(channel)
        self.call = getattr(stub, method)(iter(self._requests.get, None), timeout=60, **call)
        self.call.add_done_callback(lambda _: self._requests.put(None))

    def send(self, *messages) -> None:
        """None ends the sending."""
        for message in messages:
            self._requests.put(message)

    def reply(self) -> tuple[compute_pb2.ReplyHeader, bytes]:
        messages = [next(self.call)]
        while messages[-1].more:
            messages.append(next(self.call))
        return messages[0].header, b"".join(message.data for message in messages)

    def error(self, code: str, *quoted: object) -> error_pb2.Error:
        """The next reply must be an error of that code, whose message has all of `quoted`."""
        header, data = self.reply()
        assert header.error.code == grpc.StatusCode[code].value[0], header
        assert all(str(part) in header.error.message for part in quoted), header
        assert not data and not header.outputs
        return header.error

    def expect_sums(self, rows: int = 1) -> compute_pb2.ReplyHeader:
        """The next reply must be that of `linear(rows)`."""
        header, data = self.reply()
        assert not header.HasField("error"), header
        np.testing.assert_array_equal(np.frombuffer(data, np.float32), np.full(rows * K, K))
        return header

    def works(self) -> "Stream":
        self.send(linear())
        self.expect_sums()
        return self


def half_sent(channel: grpc.Channel, rows: int, **call) -> Stream:
    stream = Stream(channel, **call)
    stream.send(compute_pb2.LinearRequest(header=linear_header(rows), data=bytes(64), more=True))
    return stream


def gauge_is(server: Server, name: str, value: float) -> None:
    eventually(lambda: server.metrics().total(f"ballast_{name}") == value)


@contextmanager
def ends(code: str, *quoted: object) -> Iterator[pytest.ExceptionInfo]:
    """Expects a call to end with the status of that name, whose message has all of `quoted`."""
    with pytest.raises(grpc.RpcError) as caught:
        yield caught
    assert caught.value.code() is grpc.StatusCode[code], caught.value
    assert all(str(part) in caught.value.details() for part in quoted), caught.value


def health(channel: grpc.Channel, service: str = "") -> int:
    request = health_pb2.HealthCheckRequest(service=service)
    return health_pb2_grpc.HealthStub(channel).Check(request, timeout=30).status


def watch_health(channel: grpc.Channel) -> Iterator[int]:
    call = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest(), timeout=60)
    return (response.status for response in call)


def http_status(metrics_address: str, path: str) -> int:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(f"http://{metrics_address}{path}", timeout=30) as response:
            return response.status
    except urllib.error.HTTPError as error:
        return error.code


def refusal(ballastd, *flags: object, status: int = 1) -> str:
    """The standard error of a server that must exit with `status` instead of becoming ready."""
    free = ["--listen=127.0.0.1:0", "--metrics_listen=127.0.0.1:0", "--devices=cpu"]
    command = [ballastd, *free, *map(str, flags)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == status, done.stderr
    assert "INFO ready" not in done.stderr
    return done.stderr
