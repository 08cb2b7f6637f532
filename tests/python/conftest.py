"""Fixtures that run tests through a real `ballastd`, once for each backend.

BALLASTD              the binary; by default build/bin/ballastd
BALLAST_TEST_DEVICES  the backends; by default "cpu,cuda"
BALLAST_REQUIRE_GPU   if set, a missing GPU fails the cuda tests instead of skipping them
BALLAST_TEST_FILES    real model files; by default ../shared/files. Their tests skip without it
"""

import os
import signal
from collections.abc import Callable, Iterator
from pathlib import Path

import hypothesis
import numpy as np
import pytest

import ballast
from ballast._launch import LaunchError, Server

PROJECT = Path(__file__).resolve().parents[2]
BALLASTD = Path(os.environ.get("BALLASTD", PROJECT / "build/bin/ballastd"))
DEVICES = os.environ.get("BALLAST_TEST_DEVICES", "cpu,cuda").split(",")
FILES = Path(os.environ.get("BALLAST_TEST_FILES", PROJECT.parent / "shared/files")).resolve()

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _cache_dir(tmp_path_factory: pytest.TempPathFactory) -> Iterator[None]:
    """Traced programs are cached for the session, not in the user's home."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BALLAST_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def ballastd() -> Path:
    if not BALLASTD.is_file():
        pytest.fail(f"there is no {BALLASTD}: run ./dev build, or set BALLASTD")
    return BALLASTD


@pytest.fixture(scope="session")
def files() -> Path:
    """The folder of real model files, which is one of every server's weights roots."""
    if not FILES.is_dir():
        pytest.skip(f"there is no {FILES}")
    return FILES


@pytest.fixture(scope="session")
def default_flags(tmp_path_factory: pytest.TempPathFactory) -> dict[str, object]:
    """A server may load from any test's `tmp_path`."""
    roots = [tmp_path_factory.getbasetemp(), *([FILES] if FILES.is_dir() else [])]
    return {"weights_root": ",".join(map(str, roots)), "memory_budget": "2GiB"}


@pytest.fixture(scope="session", params=DEVICES)
def server(request, ballastd: Path, default_flags: dict[str, object]) -> Iterator[Server]:
    """One server for all the tests of a backend. Do not stop it: use `start_server` for that."""
    try:
        running = Server(ballastd, devices=f"{request.param}:0", **default_flags)
    except LaunchError as error:
        has_gpu = Path("/dev/nvidiactl").exists() and "CPU-only" not in str(error)
        if request.param == "cuda" and not has_gpu and "BALLAST_REQUIRE_GPU" not in os.environ:
            pytest.skip("no GPU")
        raise
    yield running
    assert running.stop() == 0, "\n".join(running.log[-30:])


@pytest.fixture(scope="session")
def device(server: Server) -> str:
    """The shared server's device: "cpu:0" or "cuda:0"."""
    return str(server.flags["devices"])


@pytest.fixture
def client(server: Server) -> Iterator[ballast.Client]:
    """A client of the shared server, which has no weights when a test begins."""
    with ballast.Client(server.address, timeout=60, retry_for=0) as connected:
        yield connected
        assert server.process.poll() is None, "\n".join(server.log[-30:])
        connected.delete(prefix="")


@pytest.fixture
def start_server(
    ballastd: Path, default_flags: dict[str, object]
) -> Iterator[Callable[..., Server]]:
    """Starts servers of the test's own: `start_server(memory_budget="64MiB")`.

    They are on the CPU. To test each backend, pass `devices=device`.
    """
    started: list[Server] = []

    def start(**flags: object) -> Server:
        if "devices" not in flags and "cpu" not in DEVICES:
            pytest.skip("the CPU backend is not among BALLAST_TEST_DEVICES")
        started.append(Server(ballastd, **{"devices": "cpu:0", **default_flags, **flags}))
        return started[-1]

    yield start
    for running in started:
        running.stop(signal.SIGKILL)


@pytest.fixture
def rng() -> np.random.Generator:
    return np.random.default_rng(0)
