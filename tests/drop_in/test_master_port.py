"""A script that names the launcher's port, in place of reading MASTER_PORT, meets its ranks as under torchrun."""

import socket

from tests.harness.job import SCRIPTS
from tests.harness.machine import TIMEOUT

# A store of its own making, which no hook in init_process_group would see.
SCRIPT = """
import os, sys, torch, torch.distributed as dist
from probe import point
rank, (host, port) = int(os.environ["RANK"]), sys.argv[1].split(":")
store = dist.TCPStore(host, int(port))
store.set(f"large/{rank}", str(rank) * 3_000_000)
assert store.get(f"large/{1 - rank}") == str(1 - rank).encode() * 3_000_000
dist.init_process_group("gloo", f"tcp://{host}:{port}", rank=rank, world_size=2)
store.add("arrivals", 1)
dist.all_reduce(total := torch.ones(1))
point("formed", total=total.item(), arrivals=store.add("arrivals", 0))
dist.barrier()
dist.destroy_process_group()
"""
GREETING_AND_PING = b"\0\xce\xf7\x85\x3c" + b"\x0d" + bytes(4)


def test_the_master_port_leads_workers_to_a_new_store_in_each_restart_and_nobody_else_to_any(job):
    (job.folder / "fixed.py").write_text(SCRIPT)
    host, port = job.endpoint.split(":")
    flags = {"rdzv_backend": "static", "rdzv_endpoint": "", "master_addr": host, "master_port": port}
    job.configure(job.folder / "fixed.py", job.endpoint, nnodes=2, max_restarts=1, **flags)
    (job.folder / "probe.py").symlink_to(SCRIPTS / "probe.py")
    hold = job.points.hold("formed", epoch=1)
    nodes = job.gang("ab")
    hold.reached(2)

    with socket.create_connection((host, int(port)), TIMEOUT) as outsider:
        outsider.sendall(GREETING_AND_PING)
        assert outsider.recv(4) == b""
    nodes[0].says("refused a TCPStore client at 127.0.0.1 that is no current worker")
    job.kill_worker(hold)

    assert [node.exit_code() for node in nodes] == [0, 0]
    formed = sorted((point.epoch, point.total, point.arrivals) for point in job.points.seen("formed"))
    assert formed == [(1, 2, 2), (1, 2, 2), (2, 2, 2), (2, 2, 2)]
