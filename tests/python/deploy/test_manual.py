"""The manual's shell examples. Its Python is run by test_examples.py."""

import base64
import json
import shlex
import struct
from pathlib import Path

import grpc
import numpy as np
import pytest

import ballast
from ballast import _gguf


def flags_of(command):
    program, *flags = shlex.split(command)
    assert program == "ballastd"
    return dict(flag.removeprefix("--").split("=", 1) for flag in flags)


def test_grpcurl_needs_no_files(tools, example, start_server):
    tools.find("grpcurl")
    server = start_server()
    script = example("api.md", "sh", "describe").replace("127.0.0.1:50051", server.address)
    described, info, reply = (
        tools.run("grpcurl", *shlex.split(command)) for command in script.split("grpcurl")[1:]
    )
    assert "rpc Linear" in described
    assert json.loads(info)["version"] == ballast.__version__
    assert struct.unpack("<f", base64.b64decode(json.loads(reply)["data"])) == (3,)


def test_the_secured_server_starts_and_tells_roles_apart(
    tools, example, start_server, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    certificate, _ = tools.certify(tmp_path)
    *preparation, command = example("security.md", "sh", "--token_file").splitlines()
    tools.run("bash", "-ec", "\n".join(preparation))
    server = start_server(**flags_of(command) | {"listen": "127.0.0.1:0"})

    tokens = dict(map(str.split, Path("tokens").read_text().splitlines()))
    tls, one = ballast.Tls(ca=certificate), np.float32([[1]])
    with ballast.Client(server.address, tls=tls, token=tokens["manage"]) as client:
        client.upload("w", one)
    with ballast.Client(server.address, tls=tls, token=tokens["compute"]) as client:
        assert client.linear(one, "w") == 1
        with pytest.raises(ballast.Error) as refusal:
            client.delete("w")
        assert refusal.value.code is grpc.StatusCode.PERMISSION_DENIED


def test_the_preloading_server_starts(example, start_server, tmp_path):
    flags = flags_of(example("flags.md", "sh", "--preload"))
    prefix, path = flags["preload"].split("=")
    _gguf.write(tmp_path / path, {"w": np.ones((1, 2), np.float32)})
    server = start_server(**flags | {"devices": "cpu", "weights_root": tmp_path})
    with ballast.Client(server.address) as client:
        assert [weight.name for weight in client.weights()] == [f"{prefix}w"]
