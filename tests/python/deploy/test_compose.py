"""The Compose files, as Compose itself reads them. That needs no container engine."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import ballast
from ballast import _gguf

yaml = pytest.importorskip("yaml")

VARIANTS = {"cuda": ["compose.yaml"], "cpu": ["compose.yaml", "cpu.yaml"]}


@pytest.fixture(params=VARIANTS)
def variant(request):
    return request.param


@pytest.fixture
def services(tools, chart, variant, tmp_path, monkeypatch):
    (tmp_path / "models").mkdir()
    monkeypatch.setenv("MODELS", str(tmp_path / "models"))
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/no-engine")
    files = [f"--file={chart.parents[1] / 'compose' / name}" for name in VARIANTS[variant]]
    return json.loads(tools.run("docker-compose", *files, "config", "--format=json"))["services"]


def bound(service):
    """From paths in the container to those on the host."""
    return {v["target"]: Path(v["source"]) for v in service["volumes"] if v["type"] == "bind"}


def dockerfile(service):
    return Path(service["build"]["context"], service["build"]["dockerfile"]).read_text()


def server_flags(service):
    program, *given = json.loads(re.search(r"^ENTRYPOINT (.*)", dockerfile(service), re.M)[1])
    assert program == "ballastd"
    return dict(flag.removeprefix("--").split("=", 1) for flag in given + service["command"])


def test_the_image_the_device_and_the_reservation_agree(services, variant):
    server = services["ballast"]
    default = re.search(r"^ARG VARIANT=(.*)", dockerfile(server), re.M)[1]
    assert server["build"].get("args", {}).get("VARIANT", default) == variant
    assert server_flags(server)["devices"] == variant
    assert ("nvidia" in json.dumps(server.get("deploy"))) == (variant == "cuda")


def test_mounts_exist_and_ports_are_on_loopback(services):
    for service in services.values():
        assert [path for path in bound(service).values() if not path.exists()] == []
        assert {port["host_ip"] for port in service["ports"]} == {"127.0.0.1"}


def test_prometheus_scrapes_the_server_and_grafana_asks_prometheus(tools, services, tmp_path):
    for target, source in bound(services["prometheus"]).items():
        shutil.copy(source, tmp_path / Path(target).relative_to("/etc/prometheus"))
    settings = tmp_path / "prometheus.yml"
    assert "1 rule files found" in tools.run("promtool", "check", "config", settings)
    (job,) = yaml.safe_load(settings.read_text())["scrape_configs"]
    address = server_flags(services["ballast"])["metrics_listen"]
    assert job["static_configs"] == [{"targets": [address.replace("0.0.0.0", "ballast")]}]

    grafana = services["grafana"]
    home = bound(grafana)[grafana["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]]
    assert json.loads(home.read_text())["panels"]
    provisioned = bound(grafana)["/etc/grafana/provisioning/datasources/prometheus.yaml"]
    (source,) = yaml.safe_load(provisioned.read_text())["datasources"]
    assert source["url"] == f"http://prometheus:{services['prometheus']['ports'][0]['target']}"


def test_ballastd_runs_with_its_arguments_and_keeps_its_store(services, start_server, tmp_path):
    service = services["ballast"]
    flags = server_flags(service)
    listening = {flags.pop("listen"), flags.pop("metrics_listen")}
    assert listening == {f"0.0.0.0:{port['target']}" for port in service["ports"]}
    (store,) = (v["target"] for v in service["volumes"] if v["type"] == "volume")
    assert flags["store_dir"] == store
    flags.update(
        devices="cpu",
        store_dir=tmp_path / "store",
        weights_root=bound(service)[flags["weights_root"]],
    )

    _gguf.write(tmp_path / "models/model.gguf", {"w": np.full((1, 2), 3, np.float32)})
    server = start_server(**flags)
    with ballast.Client(server.address) as client:
        client.load("model.gguf")
        assert server.stop() == 0
        server.start()
        assert client.linear(np.ones(2, np.float32), "w").tolist() == [6]
