"""What /metrics says."""

import re
from pathlib import Path

import pytest

import stock
from stock import K, Stream, linear

MANUAL = Path(__file__).resolve().parents[3] / "docs/metrics.md"


def test_series_exist_before_any_request(start_server):
    metrics = start_server().metrics()
    for name, labels in [
        ("requests_total", {"rpc": "Linear", "code": "OK"}),
        ("requests_total", {"rpc": "UploadWeight", "code": "RESOURCE_EXHAUSTED"}),
        ("request_duration_seconds_count", {"rpc": "Run", "phase": "queue"}),
        ("kernel_duration_seconds_bucket", {"op": "linear", "dtype": "f32", "le": "2e-06"}),
        ("resident_bytes", {"device": "cpu:0", "kind": "workspaces"}),
        ("cache_evictions_total", {"device": "cpu:0"}),
    ]:
        assert [value for _, value in metrics.samples(f"ballast_{name}", **labels)] == [0], name


def test_requests_are_counted_under_labels_that_no_client_chose(serve):
    server, channel = serve(memory_budget="64MiB")
    stream = Stream(channel)
    stream.send(linear(3), linear(weight="chosen"), linear(device="chosen"), linear(5), None)
    assert len(list(stream.call)) == 4

    metrics = server.metrics()
    counts = metrics.samples("ballast_requests_total", rpc="Linear")
    counts = {labels["code"]: count for labels, count in counts if count}
    assert counts == {"OK": 2, "NOT_FOUND": 1, "INVALID_ARGUMENT": 1}
    phases = metrics.samples("ballast_request_duration_seconds_count", rpc="Linear")
    phases = {labels["phase"]: count for labels, count in phases}
    assert phases == {"total": 4, "receive": 4, "send": 4, "queue": 2, "copy": 2, "compute": 2}
    assert metrics.total("ballast_kernel_duration_seconds_sum", op="linear", dtype="f32") > 0
    assert metrics.total("ballast_batch_tokens_sum") >= 8
    assert metrics.total("ballast_resident_bytes", kind="weights") == K * K * 4
    assert metrics.total("ballast_budget_bytes", device="cpu:0") == 64 << 20
    assert metrics.total("ballast_cache_hits_total") >= 2
    assert metrics.total("ballast_copied_bytes_total", kind="weights") == K * K * 4
    assert metrics.total("ballast_message_bytes_total", direction="sent") > 8 * K * 4
    assert "chosen" not in metrics.text and "ones" not in metrics.text


def test_manual_lists_every_metric(start_server):
    if not MANUAL.exists():
        pytest.skip("the manual is not here")
    served = re.findall(r"^# TYPE (\w+)", start_server().metrics().text, re.M)
    assert sorted(re.findall(r"^\| `(ballast_\w+)", MANUAL.read_text(), re.M)) == sorted(served)


def test_no_other_page_is_served(start_server):
    server = start_server()
    for path in ("/", "/metrics/x", "/CMakeLists.txt"):
        assert stock.http_status(server.metrics_address, path) == 404
