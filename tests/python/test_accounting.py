"""What the server says that it holds on a GPU, against what the driver says."""

import subprocess

import pytest

import ballast

ONES = bytes([0x00, 0x3C] + [0x99] * 16)
SHAPE = (14336, 4096)


def driver_bytes(server) -> int:
    query = ["--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    rows = subprocess.check_output(["nvidia-smi", *query], text=True).splitlines()
    mebibytes = dict(row.split(", ") for row in rows)
    if str(server.process.pid) not in mebibytes:
        pytest.skip("the driver does not list this container's processes")
    return int(mebibytes[str(server.process.pid)]) << 20


def test_accounting_matches_the_drivers_and_memory_comes_back(start_server, device):
    if not device.startswith("cuda"):
        pytest.skip("only a GPU has a driver")
    server = start_server(devices=device, memory_budget="4GiB")
    blocks = ONES * (SHAPE[0] * SHAPE[1] // 32)
    with ballast.Client(server.address) as client:
        empty = driver_bytes(server)
        for index in range(100):
            client.upload(f"w{index}", blocks, "q4_0", SHAPE, reuse=True)
        metrics, full = server.metrics(), driver_bytes(server)
        resident = metrics.total("ballast_resident_bytes")
        print(f"resident {resident:.0f}; the driver's figure went from {empty} to {full}")
        assert full - empty == pytest.approx(resident, rel=0.02)
        assert empty <= metrics.total("ballast_overhead_bytes")

        client.delete(prefix="")
        assert driver_bytes(server) - empty <= metrics.total("ballast_budget_bytes") / 16
