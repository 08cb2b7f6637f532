"""`ballast ls` and `rm` take a model as one thing."""

import subprocess
import sys

import numpy as np
import pytest

from ballast.models._file import ModelFile
from tiny_models import write_safetensors

MATRIX = np.ones((8, 32), np.float32)


@pytest.fixture
def command(client, server):
    def run(*arguments: object) -> list[list[str]]:
        line = [sys.executable, "-m", "ballast", f"--server={server.address}", *map(str, arguments)]
        return [row.split() for row in subprocess.check_output(line, text=True).splitlines()]

    return run


@pytest.fixture
def folder(client, tmp_path):
    """Loaded with its Dense module, beside a PyTorch module and an upload."""
    folder = tmp_path / "model"
    (folder / "2_Dense").mkdir(parents=True)
    for part in (folder, folder / "2_Dense"):
        write_safetensors(part / "model.safetensors", dict.fromkeys("abc", MATRIX))
        ModelFile(client, part).load()
    for matrix in (MATRIX, -MATRIX):
        checksum = client.upload("mine/plain", matrix, reuse=True).sha256
        client.upload(f"torch/net/{checksum}", matrix, reuse=True)
    return folder


def test_listing_has_a_row_for_each_model(command, folder, device):
    command("load", folder, "--prefix=small/", "--quantize=q8_0", "--keep=a", "--pin")
    rows = command("ls")
    assert rows[1:4] == [
        [str(folder), f"{folder}/", "6", "f32", "6.0", "KiB", device, "resident"],
        [str(folder), "small/", "3", "f32", "1.5", "KiB", device, "pinned"],
        ["torch/net", "torch/net/", "2", "f32", "2.0", "KiB", device, "resident"],
    ]
    assert [row[0] for row in rows[6:-2]] == ["mine/plain"]
    assert [row[:2] for row in command("ls", "small/b")[1:-2]] == [["small/b", "q8_0"]]


def test_model_is_removed_by_its_name_its_prefix_or_another_path(client, command, folder):
    client.load(folder, "second/")
    assert command("rm", "second", "torch/net") == [["Deleted", "5", "weights"]]
    assert command("rm", folder / "model.safetensors") == [["Deleted", "6", "weights"]]
    assert [weight.name for weight in client.weights()] == ["mine/plain"]


def test_path_takes_every_copy_however_it_was_spelled_or_quantized(client, command, folder):
    link = folder.with_name("link")
    link.symlink_to(folder)
    for name in (folder, link):
        client.load(folder, "q8/", quantize="q8_0")
        client.load(link, "q4/", quantize="q4_0", keep="b")
        client.load(folder / "model.safetensors", "kept/", quantize="q4_0", keep="a")
        command("rm", name)
        assert {weight.name.split("/")[0] for weight in client.weights()} == {"mine", "torch"}


def test_offloaded_module_is_one_model(client, command):
    torch = pytest.importorskip("torch")
    offload = pytest.importorskip("ballast.torch").offload
    offload(
        torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Linear(32, 8)), client, prefix="x/"
    )
    (row,) = command("ls")[1:-2]
    assert row[0].startswith("x/Sequential-")
    command("rm", row[0])
    assert client.weights() == []
