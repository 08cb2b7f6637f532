"""Loading files: our own, and files as people have them."""

import json
import struct

import pytest

import ballast
from ballast import _gguf
from checks import fails, normal
from tiny_models import write_safetensors

TENSOR_COUNTS = {
    "stories260K.gguf": 48,
    "stories260K-v1.gguf": 48,
    "ferrox_real_test.gguf": 21,
    "ferrox_real_test_split-00001-of-00003.gguf": 21,
    "ferrox_real_test_split-00003-of-00003.gguf": 21,
    "dummy-00001-of-00002.gguf": 10,
    "test-le-v3.gguf": 3,
    "test-be-v3.gguf": 3,
    "ggml-vocab-bert-bge.gguf": 0,
    "dtypes-with-metadata.safetensors": 36,
    "no-tensors.safetensors": 0,
    "sharded": 36,
    "sharded/model.safetensors.index.json": 36,
}


def contents(client, path) -> dict:
    client.delete(prefix="")
    return {w.name: (w.dtype, w.shape, client.read(w.name)) for w in client.load(path)}


def parse_safetensors(path) -> dict:
    content = path.read_bytes()
    start = 8 + struct.unpack_from("<Q", content)[0]
    header = json.loads(content[8:start])
    header.pop("__metadata__", None)
    return {
        name: (t["dtype"].lower(), tuple(t["shape"]), content[start:][slice(*t["data_offsets"])])
        for name, t in header.items()
    }


@pytest.mark.parametrize(("name", "count"), TENSOR_COUNTS.items())
def test_real_file_has_its_tensors(client, files, name, count):
    assert len(client.load(files / name)) == len(client.weights()) == count


def test_every_real_file_loads_and_reads_back(client, files):
    paths = [path for path in files.rglob("*") if path.suffix in (".gguf", ".safetensors")]
    assert paths
    for path in paths:
        if path.suffix == ".safetensors":
            assert contents(client, path) == parse_safetensors(path), path
        else:
            loaded = client.load(path, replace=True)
            assert all(len(client.read(w.name)) == w.size_bytes for w in loaded), path


@pytest.mark.parametrize(
    ("name", "same_as"),
    [
        ("test-be-v3.gguf", "test-le-v3.gguf"),
        ("ferrox_real_test_split-00002-of-00003.gguf", "ferrox_real_test.gguf"),
    ],
)
def test_byte_order_and_splitting_do_not_change_a_model(client, files, name, same_as):
    assert contents(client, files / name) == contents(client, files / same_as)


def test_load_reports_metadata_and_progress(client, tmp_path, rng):
    metadata = {"text": "naïve", "count": 7, "half": 0.5, "on": True, "words": ["w"] * 400_000}
    _gguf.write(tmp_path / "m.gguf", {"w": normal(rng, 3, 5)}, metadata)
    progress = []
    loaded = client.load(tmp_path / "m.gguf", "m/", progress=lambda *p: progress.append(p))
    assert [(w.name, w.dtype, w.shape) for w in loaded] == [("m/w", "f32", (3, 5))]
    assert loaded.metadata == metadata
    assert progress[-1] == (60, 60)


def test_load_takes_a_selection_or_only_looks(client, tmp_path, rng):
    path = tmp_path / "m.safetensors"
    write_safetensors(path, {name: normal(rng, 4) for name in ("a.0", "a.1", "b")})
    assert len(client.load(path, validate_only=True)) == 3
    with fails("NOT_FOUND", "c*"):
        client.load(path, tensors=["b", "c*"])
    assert client.weights() == []
    client.load(path, tensors="a.*", pin=True)
    assert [(w.name, w.pinned) for w in client.weights()] == [("a.0", True), ("a.1", True)]


def test_unusable_paths_are_refused(client, tmp_path):
    with fails("NOT_FOUND", "absent.gguf"):
        client.load(tmp_path / "absent.gguf")
    with fails("PERMISSION_DENIED"):
        client.load(__file__)
    (tmp_path / "page.gguf").write_text("<!DOCTYPE html><html><body>404</body></html>")
    with pytest.raises(ballast.Error, match="HTML"):
        client.load(tmp_path / "page.gguf")
    assert client.weights() == []
