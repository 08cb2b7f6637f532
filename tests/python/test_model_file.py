"""A model's settings and its weights are of one version, wherever that is opened from."""

import json
import os

import numpy as np
import pytest

import ballast
from ballast._launch import LaunchError
from ballast.models._file import ModelFile
from checks import fails
from tiny_models import write_safetensors


def save(folder, value: float, setting: int = 0, rows: int = 4):
    """A folder whose two matrices are filled with `value`."""
    folder.mkdir(exist_ok=True)
    tensors = {name: np.full((rows, 32), value, np.float32) for name in ("w", "table")}
    write_safetensors(folder / "new", tensors)
    (folder / "new").replace(folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"setting": setting}))
    return folder


def opened(client, path, **options) -> ModelFile:
    file = ModelFile(client, path, **options)
    file.load()
    return file


def value_of(client, file: ModelFile) -> float:
    return float(file.retrying(lambda: client.dequantize(file.weight("w")))[0, 0])


@pytest.fixture
def folder(tmp_path):
    return save(tmp_path / "model", 1)


def test_every_spelling_of_a_path_shares_one_copy(client, folder, tmp_path, tmp_path_factory):
    (tmp_path / "link").symlink_to(folder)
    relative = folder.relative_to(tmp_path_factory.getbasetemp())
    paths = [relative, folder, f"{folder}/", folder / "model.safetensors", tmp_path / "link"]
    assert {opened(client, path).prefix for path in paths} == {f"{relative}/"}
    assert len(client.weights()) == 2


def test_touching_or_copying_a_file_anew_replaces_nothing(client, folder):
    opened(client, folder)
    before = client.weights()
    file = folder / "model.safetensors"
    for change in (lambda: file.chmod(0o600), lambda: os.utime(file), lambda: save(folder, 1)):
        change()
        opened(client, folder)
        assert client.weights() == before


def test_file_replaced_while_it_is_opened_is_an_error(client, folder):
    first = opened(client, folder)
    second = ModelFile(client, folder)
    save(folder, 2, setting=1)
    with fails("FAILED_PRECONDITION", "open it again", reason="source_changed"):
        second.load()
    assert value_of(client, first) == 1


def test_compute_only_token_never_pairs_new_settings_with_old_weights(start_server, folder):
    tokens = folder.parent / "tokens"
    tokens.write_text("manage boss-0123456789abcdef\ncompute user-0123456789abcdef\n")
    server = start_server(token_file=tokens)
    with (
        ballast.Client(server.address, token="boss-0123456789abcdef") as manager,
        ballast.Client(server.address, token="user-0123456789abcdef") as user,
    ):
        with fails("PERMISSION_DENIED"):
            opened(user, folder)
        versions = opened(manager, folder, prefix="m/").versions
        save(folder, 1)
        assert opened(user, folder).versions == versions
        save(folder, 2, setting=1)
        with fails("FAILED_PRECONDITION", reason="source_changed"):
            opened(user, folder)


def test_open_model_gets_its_own_version_back_after_a_restart(start_server, folder):
    server = start_server()
    with ballast.Client(server.address) as client:
        file = opened(client, folder)
        server.stop()
        server.start()
        assert value_of(client, file) == 1
        client.delete(prefix="")
        save(folder, 2)
        with fails("FAILED_PRECONDITION", reason="source_changed"):
            value_of(client, file)


def test_model_that_cannot_fit_is_refused_and_evicts_nothing(start_server, folder, tmp_path):
    with ballast.Client(start_server(memory_budget="16MiB").address) as client:
        opened(client, folder)
        before = client.weights()
        large = save(tmp_path / "large", 1, rows=1 << 16)
        with fails("RESOURCE_EXHAUSTED", "large", "does not fit", reason="over_budget"):
            opened(client, large)
        assert client.weights() == before
        assert value_of(client, opened(client, large, quantize="q4_0")) == 1


def test_each_quantization_has_a_prefix_and_versions_of_its_own(client, folder):
    plain, whole = opened(client, folder), opened(client, folder, quantize="q8_0")
    partly = ModelFile(client, folder, quantize="q8_0")
    partly.keep("table")
    partly.load()
    assert whole.prefix == f"{folder}@q8_0/" != partly.prefix
    for file, dtypes in [(plain, "f32 f32"), (whole, "q8_0 q8_0"), (partly, "q8_0 f32")]:
        assert [client.weight(file.weight(t)).dtype for t in ("w", "table")] == dtypes.split()
        assert [file.loaded_dtype(t) for t in ("w", "table")] == dtypes.split()
    assert not set(plain.versions.values()) & set(whole.versions.values())
    assert opened(client, folder / "model.safetensors", quantize="q8_0").prefix == whole.prefix


def test_documents_of_a_folder_arrive_and_other_files_do_not(client, folder):
    names = {"modules.json", "sentence_roberta_config.json", "2_Dense/config.json", "spiece.model"}
    (folder / "2_Dense").mkdir()
    for name in (*names, "credentials.json"):
        (folder / name).write_bytes(b"\n\xff" + name.encode())
    file = ModelFile(client, folder)
    assert file.documents == {*names, "config.json"}
    assert file.data("spiece.model") == b"\n\xffspiece.model"
    assert file.document("tokenizer.json") is None


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_document_reads_alike_however_it_was_saved(client, folder, encoding):
    (folder / "config.json").write_bytes('{"é": 1}\r\n'.encode(encoding))
    file = ModelFile(client, folder)
    assert (file.document("config.json"), file.text("config.json")) == ({"é": 1}, '{"é": 1}\n')


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_index_reads_alike_however_it_was_saved(client, folder, encoding):
    (folder / "model.safetensors").rename(folder / "é.safetensors")
    index = {"weight_map": dict.fromkeys(("w", "table"), "é.safetensors")}
    text = json.dumps(index, ensure_ascii=False)
    (folder / "model.safetensors.index.json").write_text(text, encoding)
    assert {weight.name for weight in client.load(folder)} == {"w", "table"}


@pytest.mark.parametrize("content", [b"", b" ", b"null", b'{"cut', b'{"\xe9": 1}'])
def test_unreadable_document_is_named(client, folder, content):
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_bytes(content)
    with fails("INVALID_ARGUMENT", "1_Pooling/config.json"):
        ModelFile(client, folder).document("1_Pooling/config.json")


def test_load_takes_another_files_names_only_when_asked(client, folder, tmp_path):
    file = opened(client, folder, prefix="m/")
    tuned = save(tmp_path / "tuned", 2)
    with fails("ALREADY_EXISTS", folder, "replace=True", reason="name_taken"):
        client.load(tuned, "m/")
    assert value_of(client, file) == 1
    assert client.load(tuned, "m/", replace=True)[0].version not in file.versions.values()


def test_preloads_that_collide_stop_the_start(start_server, folder, tmp_path):
    tuned = save(tmp_path / "tuned", 2)
    with pytest.raises(LaunchError, match="would both be loaded as"):
        start_server(preload=f"{folder},{tuned}")
    start_server(preload=f"{folder},{folder}/model.safetensors,tuned/={tuned}")


def test_stored_upload_survives_a_preload_of_its_name(start_server, folder, tmp_path):
    server = start_server(preload=f"m/={folder}", store_dir=tmp_path / "store")
    with ballast.Client(server.address) as client:
        client.upload("m/w", np.full((4, 32), 7, np.float32))
        server.stop()
        save(folder, 2)
        server.start()
        assert [client.dequantize(name)[0, 0] for name in ("m/w", "m/table")] == [7, 2]


@pytest.mark.parametrize("damage", ["line", "cut", "empty", "no journal", "no file", "short file"])
def test_preload_does_not_fill_a_name_that_the_store_lost(start_server, folder, tmp_path, damage):
    server = start_server(store_dir=tmp_path / "store")
    upload = np.full((4, 32), 7, np.float32)
    with ballast.Client(server.address) as client:
        client.upload("m/w", upload)
        server.stop()
        journal = tmp_path / "store/v1/journal"
        (file,) = (tmp_path / "store/v1/weights").iterdir()
        text = journal.read_bytes()
        {
            "line": lambda: journal.write_bytes(text.replace(b"m/w", b"\0\0\0")),
            "cut": lambda: journal.write_bytes(text[:10]),
            "empty": lambda: journal.write_bytes(b""),
            "no journal": journal.unlink,
            "no file": file.unlink,
            "short file": lambda: file.write_bytes(file.read_bytes()[:-1]),
        }[damage]()
        server.flags["preload"] = f"m/={folder}"
        for _ in range(2):
            server.stop()
            server.start()
            with fails("DATA_LOSS", "m/w"):
                client.dequantize("m/w")
            assert [w.name for w in client.weights()] == ["m/table"] * damage.endswith("file")
        client.upload("m/w", upload)
        assert client.dequantize("m/w")[0, 0] == 7
