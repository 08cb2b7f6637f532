"""The `ballast` command and the demo."""

import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ballast import cli
from ballast._metrics import Metrics
from tiny_models import LAYERS, Decoder


@pytest.fixture
def ballast(client, server, monkeypatch, capsys):
    """Runs the command, and returns what it printed or, if it failed, its message."""
    monkeypatch.setenv("BALLAST_SERVER", server.address)

    def run(*arguments: object, fails: bool = False) -> str:
        monkeypatch.setattr(sys, "argv", ["ballast", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            cli.main()
        assert bool(stopped.value.code) == fails, stopped.value.code
        return stopped.value.code if fails else capsys.readouterr().out

    return run


@pytest.fixture
def model_file(tmp_path):
    return Decoder(quantize="q8_0").write(tmp_path / "tiny.gguf")


def test_status(ballast, device):
    assert device in ballast("status")
    for arguments in (["status", "--json"], ["--json", "status"]):
        assert json.loads(ballast(*arguments))["devices"][0]["name"] == device


def test_life_of_a_files_weights(ballast, model_file, device):
    def state() -> dict:
        return json.loads(ballast("ls", "m/output.", "--json"))[0]

    assert "Loaded 2 weights" in ballast("load", model_file, "--prefix=m/", "--tensor=output*")
    row = ballast("ls").splitlines()[1].split()
    assert row == ["m/output.weight", "q8_0", "[96,", "64]", "6.4", "KiB", device, "resident"]
    for verb, field, value in [
        ("evict", "resident", False),
        ("prefetch", "resident", True),
        ("pin", "pinned", True),
        ("unpin", "pinned", False),
    ]:
        assert "1 weight" in ballast(verb, "m/output.weight")
        assert state()[field] is value
    assert json.loads(ballast("rm", "--prefix", "", "--json")) == {"count": 2}
    assert json.loads(ballast("ls", "--json")) == []


def test_upload_takes_npy_and_raw_bytes(ballast, client, tmp_path):
    np.save(tmp_path / "w.npy", array := np.arange(6, dtype=np.float16).reshape(2, 3).T)
    ballast("upload", "a", tmp_path / "w.npy", "--pin")
    assert (client.read("a"), client.weight("a").pinned) == (array.tobytes(), True)
    (tmp_path / "w.bin").write_bytes(raw := bytes(range(36)))
    ballast("upload", "b", tmp_path / "w.bin", "--dtype=q4_0", "--shape=2,32")
    assert (client.read("b"), client.weight("b").shape) == (raw, (2, 32))
    assert "--dtype" in ballast("upload", "c", tmp_path / "w.bin", fails=True)


def test_names_stay_text(ballast, client):
    name = "[red]a\x1b[2J\n:smile:\u202e"
    client.upload(name, np.float32([1]))
    assert r"[red]a\x1b[2J\n:smile:\u202e" in ballast("ls")
    assert json.loads(ballast("ls", "--json"))[0]["name"] == name
    assert "\x1b" not in ballast("rm", name + "2", fails=True)


def test_failures_are_one_line(ballast, tmp_path):
    assert ballast("rm", "absent", fails=True).startswith("ballast: NOT_FOUND")
    assert "--prefix" in ballast("rm", fails=True)
    assert "absent.npy" in ballast("upload", "w", tmp_path / "absent.npy", fails=True)
    assert "absent.pem" in ballast("ls", "--ca", tmp_path / "absent.pem", fails=True)


def test_generate_streams_text_and_ends_with_the_rate(ballast, files):
    pytest.importorskip("tokenizers")
    out = ballast("generate", "stories260K.gguf", "--prompt=Once upon a time", "--max-tokens=11")
    assert out.startswith(", there was a little girl named Lily.\n")
    assert out.endswith(" tokens/s\n")


def test_profile_covers_the_model(ballast, model_file):
    assert "linear" in ballast("profile", model_file, "--tokens=3")
    ops = [op["op"] for op in json.loads(ballast("profile", model_file, "--json"))["profile"]]
    assert ops.count("attention") == LAYERS


def test_top_shows_the_work_of_an_interval(ballast, client, server, device):
    client.upload("w", np.ones((64, 64), np.float16))
    done = threading.Event()

    def work() -> None:
        while not done.is_set():
            client.linear(np.ones(64, np.float32), "w", profile=True)

    top = ["top", "--once", "--interval=0.4", "--metrics", server.metrics_address]
    with ThreadPoolExecutor() as pool:
        pool.submit(work)
        try:
            text, busy = ballast(*top), json.loads(ballast(*top, "--json"))
        finally:
            done.set()
    assert all(word in text for word in (device, "Linear", "f16"))
    (rpc,), (kernel,) = busy["requests"], busy["kernels"]
    assert (rpc["rpc"], rpc["errors_per_second"], kernel["op"]) == ("Linear", 0, "linear")
    assert 0 < rpc["p50_seconds"] <= rpc["p99_seconds"]
    assert busy["devices"][0]["resident_bytes"]["weights"] >= 64 * 64 * 2
    assert json.loads(ballast(*top, "--json"))["requests"] == []


def test_quantile_is_interpolated_in_its_bucket():
    buckets = {"1": 10, "3": 30, "+Inf": 40}
    text = "".join(f'h_bucket{{le="{bound}"}} {count}\n' for bound, count in buckets.items())
    assert [Metrics(text).quantile(q, "h") for q in (0.125, 0.5, 0.99)] == [0.5, 2, 3]


@pytest.mark.parametrize("with_file", [False, True])
def test_demo_makes_every_kind_of_call(ballastd, model_file, with_file):
    command = [
        sys.executable,
        "-m",
        "ballast.demo",
        "--server",
        ballastd,
        *[model_file] * with_file,
    ]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stdout + result.stderr
    calls = {line.split()[0] for line in result.stdout.splitlines() if line.rstrip().endswith("ok")}
    assert calls == {"Linear", "Attention", "Elementwise", "Run"}
    assert "ballast_resident_bytes" in result.stdout
