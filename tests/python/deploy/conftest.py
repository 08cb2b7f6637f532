"""Fixtures for what is in deploy/. `./dev test deploy` provides the programs that they run."""

import re
import shutil
import socket
import subprocess
import time
from pathlib import Path

import pytest

PROJECT = Path(__file__).resolve().parents[3]
CHART = PROJECT / "deploy/helm/ballast"


class Tools:
    """Outside programs, run on loopback. A test skips if one that it needs is missing."""

    def __init__(self, folder):
        self.folder = folder
        self.started = []

    def find(self, name):
        return shutil.which(name) or pytest.skip(f"there is no {name}")

    def attempt(self, name, *arguments, stdin=None):
        command = [self.find(name), *map(str, arguments)]
        return subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=120)

    def run(self, name, *arguments, stdin=None):
        done = self.attempt(name, *arguments, stdin=stdin)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def start(self, name, *arguments):
        with (self.folder / f"{Path(name).name}.log").open("w") as log:
            command = [self.find(name), *map(str, arguments)]
            self.started.append(subprocess.Popen(command, stdout=log, stderr=log, cwd=self.folder))
        return self.started[-1]

    def wait_until(self, holds, seconds=120):
        deadline = time.monotonic() + seconds
        while not holds():
            logs = "\n".join(log.read_text()[-2000:] for log in self.folder.glob("*.log"))
            assert time.monotonic() < deadline, logs
            assert all(process.poll() in (None, 0) for process in self.started), logs
            time.sleep(0.2)

    @staticmethod
    def free_port():
        with socket.create_server(("127.0.0.1", 0)) as listener:
            return listener.getsockname()[1]

    def certify(self, folder):
        """Writes a self-signed tls.crt for 127.0.0.1, and its tls.key."""
        folder.mkdir(parents=True, exist_ok=True)
        request = "req -x509 -nodes -newkey rsa:2048 -subj /CN=test -addext"
        files = ["-keyout", folder / "tls.key", "-out", folder / "tls.crt"]
        self.run("openssl", *request.split(), "subjectAltName=IP:127.0.0.1", *files)
        return folder / "tls.crt", folder / "tls.key"


@pytest.fixture(scope="module")
def tools(tmp_path_factory):
    toolbox = Tools(tmp_path_factory.mktemp("tools"))
    yield toolbox
    for process in toolbox.started:
        process.kill()
        process.wait()


@pytest.fixture(scope="session")
def chart():
    if not CHART.is_dir():
        pytest.skip(f"there is no {CHART}")
    return CHART


@pytest.fixture(scope="session")
def example():
    """`example(page, language, word)` is the one block of code in the manual that has the word."""

    def find(page, language, word):
        text = (PROJECT / "docs" / page).read_text(encoding="utf-8")
        blocks = re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
        (found,) = (block for block in blocks if word in block)
        return found

    return find
