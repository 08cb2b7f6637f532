"""Flags, sizes and flag files as people write them."""

import re
import subprocess
from pathlib import Path

import pytest

import ballast
from stock import refusal

PROJECT = Path(__file__).resolve().parents[3]


def info(server) -> ballast.ServerInfo:
    with ballast.Client(server.address) as client:
        return client.info()


def printed(ballastd, flag: str) -> str:
    return subprocess.run([ballastd, flag], capture_output=True, text=True, check=True).stdout


def test_one_version_everywhere(ballastd, start_server):
    server = start_server()
    assert printed(ballastd, "--version") == f"ballastd {ballast.__version__}\n"
    assert info(server).version == ballast.__version__
    assert server.metrics().total("ballast_build_info", version=ballast.__version__) == 1


def test_manual_has_every_flag_with_its_default(ballastd):
    manual = PROJECT / "docs/flags.md"
    if not manual.exists():
        pytest.skip("the manual is not here")
    documented = dict(re.findall(r"^\| `--(\w+)` \| (?:`(\S+)`)?", manual.read_text(), re.M))
    shown = re.findall(r"^  --(\w+)(?:=(?:[A-Z]+|(\S+)))?$", printed(ballastd, "-h"), re.M)
    assert documented == dict(shown)


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("8GiB", 8 << 30),
        ("8Gi", 8 << 30),
        ("8 gb", 8 * 10**9),
        ("1.5G", 1_500_000_000),
        (" .5 mib ", 1 << 19),
        ("100000000", 10**8),
    ],
)
def test_sizes_take_the_usual_spellings(start_server, text, size):
    found = info(start_server(max_request_bytes=text))
    assert found.limits["max_request_bytes"] == size


def test_budget_is_a_size_or_a_share(start_server):
    assert info(start_server(memory_budget="64 MiB")).devices[0].budget_bytes == 64 << 20
    device = info(start_server(memory_budget="12.5 %")).devices[0]
    assert device.budget_bytes == pytest.approx(device.total_bytes / 8, rel=1e-3)


@pytest.mark.parametrize(
    "flag",
    [
        "--memory_budget=0.9",
        "--memory_budget=101%",
        "--memory_budget=1,5G",
        "--memory_budget=-1",
        "--max_inflight_bytes=8GiBs",
        "--max_inflight_bytes=99999999PiB",
        "--max_streams=0",
        "--max_streams=1e3",
        "--stall_timeout=1m30",
        "--stall_timeout=0",
        "--graphs=maybe",
        "--client_share=0.5",
        "--store_dir",
        "--token_file=",
        "--store_dir=~someone/c",
        "--store_dir=$HOME/c",
        "--no_such_flag",
        "model.gguf",
    ],
)
def test_bad_flag_is_named(ballastd, flag):
    message = refusal(ballastd, flag, status=2)
    assert all(part in message for part in flag.split("="))


@pytest.mark.parametrize("address", ["50051", "::1:80", "127.0.0.1:65536", "127.0.0.1:", "unix:"])
def test_bad_address_is_refused(ballastd, address):
    assert "--listen" in refusal(ballastd, f"--listen={address}")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_flag_file_as_people_write_it(start_server, tmp_path, encoding):
    lines = ["--max_streams=7", "", "# limits", "  --max-queue 9  # a few", "max_plans = '11'"]
    lines += ["--stall_timeout=1m30s", "--max_request_bytes 8 gb", "--max_models=1"]
    (tmp_path / "flags").write_bytes("\r\n".join(lines).encode(encoding))
    limits = info(start_server(flagfile=tmp_path / "flags", max_models=2)).limits
    names = ["max_streams", "max_queue", "max_plans", "stall_timeout", "max_request_bytes"]
    assert [limits[name] for name in names] == [7, 9, 11, 90, 8e9]
    assert limits["max_models"] == 2  # The later one wins.


def test_fault_in_a_flag_file_gives_its_line(ballastd, tmp_path):
    (tmp_path / "flags").write_text("\n--max_queue=many\n")
    assert "line 2: --max_queue" in refusal(ballastd, "--flagfile", tmp_path / "flags", status=2)


@pytest.mark.parametrize(
    "line",
    [
        "--store_dir=a --token_file=t",
        "--store_dir a\t--token-file t",
        "store_dir=a token_file=t",
        "store_dir = a listen = :0",
        "store_dir a token_file t",
        '--store_dir="a" --token_file="t"',
        "--store_dir=a--token_file=t",
        "store_dir=atoken_file=t",
        "--store_dir=a \u2013token_file=t",
        "--store_dir=a --tokens=t",
        "--store_dir --token_file=t",
        "--weights_root=a,--token_file=t",
        "--store_dir=a \\",
        "--store_dir=${HOME}/a",
        "--store_dir=\u201ca\u201d",
        '--store_dir="a #1"',
        "--flagfile=flags",
    ],
)
def test_line_that_could_be_misread_is_refused(ballastd, tmp_path, monkeypatch, line):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "flags").write_text(f"{line}\n", encoding="utf-8")
    assert "line 1" in refusal(ballastd, "--flagfile=flags", status=2)
    assert [path.name for path in tmp_path.iterdir()] == ["flags"]


def test_flag_file_that_lost_its_contents_is_refused(ballastd, start_server, tmp_path):
    (tmp_path / "flags").touch()
    assert "is empty" in refusal(ballastd, "--flagfile", tmp_path / "flags", status=2)
    (tmp_path / "flags").write_text("# The defaults.")
    assert info(start_server(flagfile=tmp_path / "flags")).limits["max_queue"] == 4096


def test_no_flag_is_lost_in_another_flags_value(ballastd):
    assert "own argument" in refusal(ballastd, "--store_dir=/a --token_file=/t", status=2)
    assert "--store_dir" in refusal(ballastd, "--store_dir", "--token_file=/t", status=2)
    assert "cannot read '/absent'" in refusal(ballastd, "--weights_root=", "--token_file=/absent")


@pytest.mark.parametrize("folder", ["my models", "models--listen--v1", "mod\xe8les", "a=b"])
def test_path_is_read_as_meant(start_server, tmp_path, monkeypatch, folder):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "flags").write_text(f"store_dir ~/{folder}\n", encoding="utf-16")
    start_server(flagfile="~/flags")
    assert (tmp_path / folder).is_dir()


def test_file_in_a_legacy_encoding_is_refused_by_line(ballastd, tmp_path):
    (tmp_path / "flags").write_text("# caf\xe9\nstore_dir=/mod\xe8les\n", encoding="cp1252")
    message = refusal(ballastd, "--flagfile", tmp_path / "flags", status=2)
    assert "line 2" in message and "UTF-8" in message
