"""The Python client as others install it: in a clean environment outside the checkout."""

import os
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

PROJECT = Path(__file__).resolve().parents[2]

pytestmark = pytest.mark.skipif(
    "BALLAST_TEST_PACKAGES" not in os.environ, reason="it downloads: run ./dev test packages"
)


def run(*command, cwd=None):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prefix")
    run("cmake", "--install", PROJECT / "build", "--prefix", folder)
    return folder


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """An sdist, and the wheel that is built from it."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, PROJECT / "clients/python")
    return folder


def test_both_archives_have_the_stubs_and_are_typed(dist):
    with zipfile.ZipFile(*dist.glob("*-py3-none-any.whl")) as wheel:
        in_wheel = wheel.namelist()
    with tarfile.open(*dist.glob("*.tar.gz")) as sdist:
        in_sdist = [name.partition("/")[2] for name in sdist.getnames()]
    for names in (in_wheel, in_sdist):
        assert {"ballast/py.typed", "ballast/v1/compute_pb2.py"} <= set(names)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_client_runs_the_demo_on_an_installed_server(dist, prefix, tmp_path, source):
    from_git = f"git+{PROJECT.as_uri()}#subdirectory=clients/python"
    run(sys.executable, "-m", "venv", tmp_path)
    python, server = tmp_path / "bin/python", prefix / "bin/ballastd"
    package = from_git if source == "git" else next(dist.glob("*.whl"))
    run(python, "-m", "pip", "install", "--no-compile", "--only-binary=:all:", package)
    printed = run(python, "-m", "ballast.demo", "--server", server, cwd=tmp_path)
    assert any("Linear" in row and row.split()[-1] == "ok" for row in printed.splitlines()), printed

    version = (PROJECT / "VERSION").read_text().strip()
    assert version in run(tmp_path / "bin/ballast", "--version").split()
    assert version in run(server, "--version").split()
