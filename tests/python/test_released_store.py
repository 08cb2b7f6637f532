"""A store of version 1, as the first release wrote it, opens whole."""

import hashlib
import json
import os
import subprocess
import zlib
from pathlib import Path

import numpy as np
import pytest

import ballast

SHARED = Path(__file__).resolve().parents[3] / "shared"
ARCHIVE = Path(os.environ.get("BALLAST_TEST_FILES", SHARED / "files")).parent / "store-v1.tar.gz"
RAMP = np.arange(256, dtype=np.float32).reshape(8, 32)


def compact(record: dict) -> bytes:
    return json.dumps(record, separators=(",", ":"), ensure_ascii=False).encode()


def put(name: str, file: Path, **fields: object) -> dict:
    """Of a safetensors file that holds RAMP."""
    size = file.stat().st_size
    record = {"op": "put", "device": "cpu:0", "name": name, "dtype": "f32", "shape": RAMP.shape}
    return record | {"pinned": False, "size": size, "offset": size - RAMP.nbytes, **fields}


def write_store(store: Path) -> None:
    """Uploads that share a file, a deletion, a pin, and references that were read or were not."""
    sha256 = hashlib.sha256(b"f32[8,32]\n" + RAMP.tobytes()).hexdigest()
    upload, model = store / f"v1/weights/{sha256}.safetensors", store.with_suffix(".safetensors")
    upload.parent.mkdir(parents=True)
    tensor = {"data_offsets": [0, RAMP.nbytes], "dtype": "F32", "shape": RAMP.shape}
    header = compact({"__metadata__": {"ballast.sha256": sha256}, "weight": tensor})
    header += b" " * (-len(header) % 8)
    for file in (upload, model):
        file.write_bytes(len(header).to_bytes(8, "little") + header + RAMP.tobytes())
    crc, stat = zlib.crc32(RAMP.tobytes()), model.stat()
    stamp = {"mtime_ns": stat.st_mtime_ns, "ctime_ns": stat.st_ctime_ns, "inode": stat.st_ino}
    reference = {"file": str(model), "path": str(model), "big_endian": False, **stamp}
    changes = [
        *(put(n, upload, sha256=sha256, crc32=crc) | {"file": upload.name} for n in "abé"),
        put("read/weight", model, crc32=crc) | reference,
        put("unread/weight", model) | reference,
        {"op": "delete", "device": "cpu:0", "name": "b"},
        {"op": "pin", "device": "cpu:0", "name": "a"},
    ]
    lines = [compact(record) for change in changes for record in (change, {"op": "commit"})]
    (store / "v1/journal").write_bytes(b"".join(b"%08x %b\n" % (zlib.crc32(x), x) for x in lines))


def assert_opens_whole(start_server, store: Path, pins: dict[str, bool]) -> None:
    """And again after this release has written to it."""
    for _ in range(2):
        server = start_server(store_dir=store)
        with ballast.Client(server.address) as client:
            assert {weight.name: weight.pinned for weight in client.weights()} == pins
            for weight in client.weights():
                data = client.read(weight.name)
                kind = f"{weight.dtype}[{','.join(map(str, weight.shape))}]\n".encode()
                if weight.path:
                    assert data == RAMP.tobytes()
                else:
                    assert hashlib.sha256(kind + data).hexdigest() == weight.sha256
                copy = client.upload("copy", data, weight.dtype, weight.shape)
                assert copy.version == client.weight(weight.name).version
                client.delete("copy")
        assert server.stop() == 0
        assert not any((store / "v1/damaged").iterdir())


def test_store_in_the_first_releases_format_opens_whole(start_server, tmp_path):
    write_store(store := tmp_path / "store")
    pins = {"a": True, "é": False, "read/weight": False, "unread/weight": False}
    assert_opens_whole(start_server, store, pins)


@pytest.mark.skipif(not ARCHIVE.is_file(), reason=f"there is no {ARCHIVE}")
def test_store_that_the_first_release_wrote_opens_whole(start_server, tmp_path):
    (store := tmp_path / "store").mkdir()
    subprocess.run(["tar", "-xzf", ARCHIVE, "-C", store], check=True)
    pins = {"half": False, "ones": True, "ramp": False, "the same é/ramp": False}
    assert_opens_whole(start_server, store, pins)
