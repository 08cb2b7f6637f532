"""Times PyTorch's flash and cuDNN attention on the cases of `ballast_bench attention`.

The method is the same: cold keys and values, launches chained in one CUDA graph, the median of
seven replays, and a check against float64 first. The peers read dense F16 arrays and write F16.
"""

import argparse
import statistics
from collections.abc import Callable

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

CASES = "1x1x1024,1x1x8192,1x1x32768,32x1x2048,1x2048x2048,1x8192x8192"
PEERS = {"flash": SDPBackend.FLASH_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}
HEADS, KV_HEADS, HEAD_SIZE = 32, 8, 128
COLD_BYTES = 512 << 20
LEAST_OPS = 16


def parse_case(text: str) -> tuple[int, int, int]:
    batch, queries, keys = map(int, text.split("x"))
    if queries not in (1, keys):
        # PyTorch aligns its causal mask to the first key, and Ballast to the last.
        raise SystemExit(f"{text}: the peers take one query, or as many as keys")
    return batch, queries, keys


def attend(q: torch.Tensor, kv: torch.Tensor) -> torch.Tensor:
    return scaled_dot_product_attention(q, kv[0], kv[1], is_causal=q.shape[2] > 1, enable_gqa=True)


def check(q: torch.Tensor, kv: torch.Tensor) -> None:
    """Compares the last query of the last head, which sees every key."""
    keys, values = kv[:, -1, -1].double()
    want = torch.softmax(keys @ q[-1, -1, -1].double() / HEAD_SIZE**0.5, dim=0) @ values
    nmse = float((attend(q, kv)[-1, -1, -1] - want).square().sum() / want.square().sum())
    if not nmse <= 2e-5:
        raise SystemExit(f"the peer is wrong: NMSE {nmse:.1e}")


def median_microseconds(run: Callable[[], None]) -> float:
    times = []
    for _ in range(8):
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        run()
        stop.record()
        stop.synchronize()
        times.append(1e3 * start.elapsed_time(stop))
    return float(statistics.median(times[1:]))


def time_case(batch: int, queries: int, keys: int) -> float:
    q = torch.randn(batch, HEADS, queries, HEAD_SIZE, dtype=torch.half, device="cuda")
    kv = torch.randn(2, batch, KV_HEADS, keys, HEAD_SIZE, dtype=torch.half, device="cuda")
    check(q, kv)
    copies = [kv.clone() for _ in range(-(-COLD_BYTES // kv.nbytes))]
    ops = max(len(copies), LEAST_OPS)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for i in range(ops):
            attend(q, copies[i % len(copies)])
    return median_microseconds(graph.replay) / ops


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", default=CASES, help="BATCHxQUERIESxKEYS,...")
    cases = [parse_case(text) for text in parser.parse_args().cases.split(",")]
    if not torch.cuda.is_available():
        raise SystemExit("PyTorch sees no GPU")
    print("batch", "queries", "keys", *PEERS, sep="\t")
    for case in cases:
        cells = []
        for backend in PEERS.values():
            with sdpa_kernel(backend):
                cells.append(f"{time_case(*case):.2f}")
        print(*case, *cells, sep="\t", flush=True)


if __name__ == "__main__":
    main()
