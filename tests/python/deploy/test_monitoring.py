"""The dashboard, the alerts and the manual's queries, against a real Prometheus."""

import contextlib
import json
import re
import urllib.parse
import urllib.request
from pathlib import Path

import numpy as np
import pytest

import ballast
from ballast import _gguf

yaml = pytest.importorskip("yaml")


def queries_of_the_manual(example):
    (rule,) = yaml.safe_load(example("deployment.md", "yaml", "metricsQuery"))
    scaling = rule["metricsQuery"]
    filled = {"GroupBy": "pod", "Series": "ballast_queue_depth", "LabelMatchers": 'pod="p"'}
    for field, value in filled.items():
        scaling = scaling.replace(f"<<.{field}>>", value)
    return [rule["seriesQuery"], scaling, *example("metrics.md", "promql", "").split("\n\n")]


def test_the_alerts_fire_when_they_should(tools, chart):
    assert "SUCCESS" in tools.run("promtool", "check", "rules", chart / "files/alerts.yaml")
    cases = Path(__file__).with_name("alerts_test.yaml")
    assert "SUCCESS" in tools.run("promtool", "test", "rules", cases)


def test_the_metrics_pass_promtool_and_are_those_that_the_alerts_name(tools, chart, start_server):
    page = start_server().metrics().text
    assert tools.run("promtool", "check", "metrics", stdin=page) == ""
    named = set(re.findall(r"ballast_\w+", (chart / "files/alerts.yaml").read_text()))
    assert named <= set(re.findall(r"^ballast_\w+", page, re.MULTILINE))


def test_every_query_has_data(tools, chart, example, start_server, tmp_path):
    server = start_server(memory_budget="2MiB")
    port = tools.free_port()
    pod = {"targets": [server.metrics_address], "labels": {"namespace": "n", "pod": "p"}}
    job = {"job_name": "ballast", "static_configs": [pod]}
    settings = {"global": {"scrape_interval": "1s"}, "scrape_configs": [job]}
    (tools.folder / "prometheus.yml").write_text(json.dumps(settings))
    tools.start("prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data",
                f"--web.listen-address=127.0.0.1:{port}")  # fmt: skip

    def has_data(query):
        query = query.replace("$instance", ".*").replace("$__rate_interval", "1m")
        url = f"http://127.0.0.1:{port}/api/v1/query?{urllib.parse.urlencode({'query': query})}"
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with contextlib.suppress(OSError), direct.open(url, timeout=10) as response:
            return any(float(row["value"][1]) >= 0 for row in json.load(response)["data"]["result"])
        return False

    panels = json.loads((chart / "files/dashboard.json").read_text())["panels"]
    empty = [target["expr"] for panel in panels for target in panel["targets"]]
    assert len(empty) > len(panels)
    empty += queries_of_the_manual(example)

    # The budget holds one of the two, so that using them in turn misses and evicts.
    with ballast.Client(server.address) as client:
        for name in "ab":
            _gguf.write(tmp_path / name, {name: np.ones((512, 512), np.float32)})
            client.load(str(tmp_path / name))

        def answered_under_load():
            for name in ("a", "a", "b", "missing"):
                with contextlib.suppress(ballast.Error):
                    client.linear(np.ones(512, np.float32), name)
            with client.workspace() as workspace:
                workspace.attention(*np.ones((3, 1, 1, 8), np.float32), causal=True, cache="c")
            empty[:] = [query for query in empty if not has_data(query)]
            return not empty

        try:
            tools.wait_until(answered_under_load, seconds=60)
        finally:
            assert empty == []
