"""A few seconds of what `./dev soak` does for minutes."""

import soak


def test_mixed_load_gets_no_wrong_answer_and_leaves_nothing_behind(start_server, device, tmp_path):
    server = start_server(devices=device, memory_budget=soak.BUDGET, store_dir=tmp_path)
    counts, _ = soak.soak(server, seconds=3, clients=16)
    assert counts["multiply"] > 0
    assert server.metrics().total("ballast_cache_evictions_total") > 0


def test_kill_9_during_uploads_loses_nothing_acknowledged(start_server, tmp_path):
    server = start_server(memory_budget=soak.BUDGET, store_dir=tmp_path)
    soak.kill_during_uploads(server, rounds=3)
    assert server.metrics().total("ballast_weights") == soak.WEIGHTS
