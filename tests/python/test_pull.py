"""`ballast pull`, from a stand-in for the Hub on a loopback port."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest

import ballast
from ballast._hub_files import choose
from ballast.models import Encoder
from checks import fails
from tiny_models import Bert

NAME = "maker/model"


def digest(data: object) -> str:
    return hashlib.sha1(repr(data).encode()).hexdigest()


class Hub(ThreadingHTTPServer):
    """Has one repository, of `files`. Those in `refused` get a status and an error code."""

    def __init__(self, home: Path) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.home = home
        self.files: dict[str, bytes] = {}
        self.refused: dict[str, tuple[int, str]] = {}
        self.sent: list[str] = []

    def pull(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        """In a process of its own, since huggingface_hub reads its settings on import."""
        self.sent.clear()
        kept = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        own = {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(self.home / "hf"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
            "BALLAST_WEIGHTS_ROOT": str(self.home / "root"),
        }
        command = [sys.executable, "-m", "ballast", "pull", *arguments]
        return subprocess.run(command, env=kept | own, capture_output=True, text=True, timeout=120)

    def pulled(self) -> dict[str, bytes]:
        folder = self.home / "root" / NAME
        found = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*")}
        return {k: p.read_bytes() for k, p in found.items() if p.is_file() and k[0] != "."}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        files, commit = self.server.files, digest(self.server.files)
        path = self.path.partition("?")[0]
        file = path.removeprefix(f"/{NAME}/resolve/{commit}/")
        if path == f"/api/models/{NAME}":
            self.reply(200, json.dumps({"id": NAME, "sha": commit}).encode())
        elif path == f"/api/models/{NAME}/tree/{commit}":
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": digest(data)}
                for name, data in files.items()
            ]
            self.reply(200, json.dumps(tree).encode())
        elif file in self.server.refused:
            status, code = self.server.refused[file]
            self.reply(status, b"", {"X-Error-Code": code})
        elif file in files:
            self.server.sent += [file] * (self.command == "GET")
            self.reply(200, files[file], {"ETag": digest(files[file]), "X-Repo-Commit": commit})
        else:
            code = "RevisionNotFound" if NAME in path else "RepoNotFound"
            self.reply(404, b"", {"X-Error-Code": code})

    do_HEAD = do_GET

    def reply(self, status: int, body: bytes, headers: dict[str, str] | None = None) -> None:
        self.send_response(status)
        for key, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments: object) -> None:
        pass


@pytest.fixture
def hub(tmp_path):
    pytest.importorskip("huggingface_hub")
    with Hub(tmp_path) as running:
        threading.Thread(target=running.serve_forever, args=(0.02,), daemon=True).start()
        yield running
        running.shutdown()


def test_pulled_model_opens_by_its_name(hub, start_server, tmp_path):
    source = Bert().write(tmp_path / "source")
    paths = [path for path in source.rglob("*") if path.is_file()]
    needed = {path.relative_to(source).as_posix(): path.read_bytes() for path in paths}
    others = ["model.py", "pytorch_model.bin", "onnx/config.json", "trainer_state.json"]
    hub.files = needed | dict.fromkeys(others, b"unused")
    result = hub.pull(NAME, "--json")
    assert json.loads(result.stdout)["model"] == NAME, result.stderr
    assert hub.pulled() == needed and sorted(hub.sent) == sorted(needed)

    with ballast.Client(start_server(weights_root=f"{tmp_path / 'root'},{source}").address) as c:
        np.testing.assert_array_equal(*(Encoder(c, m).embed([[1, 2, 3]]) for m in (NAME, source)))


def test_folder_holds_one_whole_version_whatever_happens(hub):
    index = json.dumps({"weight_map": {"w": "a.safetensors"}}).encode()
    same = {"vocab.txt": b"words"}
    old = {"config.json": b"1", "model.safetensors.index.json": index, "a.safetensors": b"old"}
    new = {"config.json": b"2", "model.safetensors": b"new"}
    hub.files = old | same
    assert hub.pull(NAME).returncode == 0

    hub.files, hub.refused = new | same, {"model.safetensors": (403, "GatedRepo")}
    assert "is gated" in hub.pull(NAME).stderr
    assert hub.pulled() == old | same

    hub.refused = {}
    assert "Pulled" in hub.pull(NAME).stdout
    assert hub.pulled() == new | same and hub.sent == ["model.safetensors"]
    assert "Up to date" in hub.pull(NAME).stdout and hub.sent == []


def test_gguf_files_of_one_repository_stay_side_by_side(hub):
    hub.files = {"m-Q4_0.gguf": b"four", "m-Q8_0.gguf": b"eight"}
    for kind in ("Q4_0", "Q8_0"):
        assert f"as {NAME}/m-{kind}.gguf" in hub.pull(NAME, "--file", kind.lower()).stdout
    assert hub.pulled() == hub.files


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["maker/typo"], "has no model maker/typo"),
        (["../model"], "is not a model's name"),
        ([NAME, "--revision=v9"], "has no revision 'v9'"),
        ([NAME], "holds files that were not pulled"),
    ],
)
def test_refusal_is_one_line_and_changes_nothing(hub, tmp_path, arguments, complaint):
    hub.files = {"model.safetensors": b"theirs"}
    (tmp_path / "root" / NAME).mkdir(parents=True)
    (tmp_path / "root" / NAME / "model.safetensors").write_bytes(b"mine")
    result = hub.pull(*arguments)
    assert result.returncode == 1 and complaint in result.stderr, result.stderr
    assert result.stderr.count("\n") == 1
    assert hub.pulled() == {"model.safetensors": b"mine"}


def chosen(files: list[str], wanted: str | None = None, **documents: object) -> list[str]:
    def read(file: str) -> bytes:
        return json.dumps(documents[file.split(".")[-2]]).encode("utf-8-sig")

    return choose(NAME, files, wanted, read).files


def test_index_and_modules_say_which_weights_are_needed():
    needed = ["2_Dense/config.json", "2_Dense/model.safetensors", "a.safetensors"]
    needed += ["model.safetensors.index.json", "modules.json"]
    others = ["consolidated.safetensors", "2_Dense/pytorch_model.bin", "old/model.safetensors"]
    modules = [{"path": ""}, {"path": "2_Dense"}]
    index = {"weight_map": {"w": "a.safetensors"}}
    assert chosen(needed + others, index=index, modules=modules) == needed
    for shard in ("2_Dense/pytorch_model.bin", "absent.safetensors"):
        with fails("INVALID_ARGUMENT", shard):
            chosen(needed + others, index={"weight_map": {"w": shard}})
    with fails("INVALID_ARGUMENT", "modules.json", "malformed"):
        chosen(needed, index=index, modules=[1])


def test_one_gguf_model_is_chosen():
    split = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]
    files = ["m-Q6_K.gguf", "m-Q6_K_L.gguf", "m-F16.gguf", "m-BF16.gguf", "mmproj-F16.gguf", *split]
    assert chosen(files, "q6_k") == chosen(files, "m-Q6_K.gguf") == ["m-Q6_K.gguf"]
    assert chosen(files, "f16") == ["m-F16.gguf"]
    assert chosen(files, "q8_0") == chosen(files, split[1]) == split
    assert chosen([*split, "config.json", "mmproj-F16.gguf"]) == split
    for wanted in (None, "q6", "q2_k"):
        with fails("INVALID_ARGUMENT", "--file", "m-Q6_K.gguf, m-Q6_K_L.gguf"):
            chosen(files, wanted)


def test_pickles_are_never_chosen():
    for wanted in (None, "pytorch_model.bin"):
        with fails("INVALID_ARGUMENT", "only pickles"):
            chosen(["config.json", "pytorch_model.bin"], wanted)
