"""What checkpoints cost: beside DCP's `async_save`, in throughput, in a restore, and in a worker's memory."""

import argparse
import asyncio
import contextlib
import os
import re
import socket
import statistics
import sys
import threading
import time
from collections.abc import Callable
from itertools import pairwise

from benchmarks.common import WORKLOADS, fresh_job, spread, verdict
from phalanx_train.checkpoint.messages import Attach, FetchShard
from phalanx_train.checkpoint.transfer import ShardClient, VaultService
from phalanx_train.checkpoint.vault import SLOTS_PER_RANK, Vault
from phalanx_train.net.address import listen, port_of
from phalanx_train.net.peers import PeerServer, Pool
from phalanx_train.net.streams import count_for
from phalanx_train.protocol.records import Checkpoint, Peer
from phalanx_train.shards.buffer import Buffer, unfreed
from phalanx_train.util.aio import Notifier, Tasks
from tests.harness.machine import eventually

ROUNDS, SMALL, LARGE, RESTORED = 7, 256, 2560, 513  # the sizes are in MiB
LINEAR, BUDGET, SHARE_OF_LOOPBACK, SECOND_COPY = 1.25, 0.02, 0.8, 0.1
SECONDS = 300
CHECKED_STEPS, FIRST_STEPS, CHECKS = 1000, 10, 0.005


def blocking(mib: int) -> tuple[float, float]:
    with fresh_job() as job:
        holds = [job.points.hold("idle", step=step) for step in range(SLOTS_PER_RANK + ROUNDS + 1)]
        job.configure(WORKLOADS / "against_dcp.py", mib, snapshot_every=1, replicas=1)
        job.start("a")
        for step, hold in enumerate(holds):
            hold.reached()
            if step:
                job.sealed(step)
            if hold is not holds[-1]:
                hold.release()
        rounds = job.points.seen("timed")[SLOTS_PER_RANK:]
    ours, theirs = [1000 * each.ours for each in rounds], [1000 * each.theirs for each in rounds]
    print(f"{mib} MiB: commit() {spread(ours, 'ms')}; async_save {spread(theirs, 'ms')}")
    return statistics.median(ours), statistics.median(theirs)


def against_dcp() -> list[bool]:
    small, large = blocking(SMALL), blocking(LARGE)
    growth = large[0] / small[0] / (LARGE / SMALL)
    return [
        *(
            verdict(f"commit() takes {ours / theirs:.2f}x async_save's time", ours < theirs)
            for ours, theirs in (small, large)
        ),
        verdict(f"a byte of the larger state takes {growth:.2f}x as long; linear is up to {LINEAR}x", growth <= LINEAR),
    ]


def overhead() -> list[bool]:
    """Two runs differ by more than 2% anyway. So the steps just after each snapshot are set against those before."""
    with fresh_job() as job:
        job.configure(WORKLOADS / "steady.py", SECONDS, nnodes=2)
        assert [node.exit_code(2 * SECONDS) for node in job.gang("ab")] == [0, 0]
        ends, snapshots = (getattr(job.points.seen("finished")[0], name) for name in ("ends", "snapshots"))
    costs, lost, whole = [], 0.0, 0.0
    for first, following in pairwise(snapshots[SLOTS_PER_RANK:]):
        middle = (first + following) // 2  # replication is over by then
        quiet = (ends[following - 1] - ends[middle - 1]) / (following - middle)
        taken = ends[following - 1] - ends[first - 1]
        costs.append(100 * (1 - quiet * (following - first) / taken))
        lost, whole = lost + taken * costs[-1] / 100, whole + taken
    print(f"auto: a snapshot every {whole / len(costs):.1f} s; the cost of each interval {spread(costs, '%')}")
    return [verdict(f"auto costs {lost / whole:.1%} of throughput; the target is {BUDGET:.0%}", lost / whole <= BUDGET)]


def checks() -> list[bool]:
    """All of `commit()` is counted, and not only what the checks have added to it."""
    with fresh_job() as job:
        job.configure(WORKLOADS / "checked.py", CHECKED_STEPS, nproc_per_node=2, snapshot_every=10 * CHECKED_STEPS)
        assert job.start("a").exit_code(SECONDS) == 0
        (timed,) = job.points.seen("finished", rank=0)
    ours, whole = timed.ours[FIRST_STEPS:], timed.whole[FIRST_STEPS:]
    print(f"{statistics.mean(ours) * 1e6:.0f} µs of a step of {statistics.mean(whole) * 1e3:.1f} ms")
    print(f"the first {FIRST_STEPS} steps: {sum(timed.ours[:FIRST_STEPS]) * 1e3:.0f} ms in all")
    share = sum(ours) / sum(whole)
    return [
        verdict(f"Phalanx takes {share:.2%} of a step with no snapshot; the target is {CHECKS:.1%}", share < CHECKS)
    ]


def loopback(size: int, connections: int) -> float:
    """Seconds for `sendfile` to `recv_into`, with no checksum, between buffers that are touched as a spare's are."""
    source, into = Buffer(size, touched=True), Buffer(size, touched=True)

    def send(sock: socket.socket, start: int, end: int) -> None:
        while start < end:
            start += os.sendfile(sock.fileno(), source.fd, start, end - start)

    def receive(sock: socket.socket, start: int, end: int) -> None:
        while start < end:
            start += sock.recv_into(into.view[start:end])

    with contextlib.ExitStack() as stack:
        server, threads = stack.enter_context(socket.create_server(("127.0.0.1", 0))), []
        for span in pairwise(size * index // connections for index in range(connections + 1)):
            for work, sock in ((send, socket.create_connection(server.getsockname())), (receive, server.accept()[0])):
                threads.append(threading.Thread(target=work, args=(stack.enter_context(sock), *span)))
        began = time.perf_counter()
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return time.perf_counter() - began


def fetch() -> tuple[float, int]:
    """The seconds in which a spare fetches a dead node's shard, and the most that a worker's private memory grew."""
    with fresh_job() as job:
        hold = job.points.hold("saved", epoch=1)
        job.configure(WORKLOADS / "restoring.py", RESTORED, snapshot_every=1, nnodes=2, lease_ttl=2)
        flags = [
            ("a", "--node-rank=0", "--rdzv-conf=is_host=1"),
            *((n, f"--node-rank={r}", "--rdzv-conf=is_host=0") for n, r in (("b", 1), ("c", 9))),
        ]
        _, b, c = (job.start(*each, LOGLEVEL="DEBUG") for each in flags)
        hold.reached(2)
        c.says("has the memory for")
        job.warm(c)
        starting = job.points.hold("starting", epoch=2)  # the workers' own start would take the two cores
        b.kill()
        seconds = float(re.findall(r"in ([0-9.]+) s", c.says("has fetched rank 1"))[0])
        starting.release()
        return seconds, max(point.growth for point in job.points.wait("saved", 4))


async def fetch_alone(size: int) -> float:
    """The seconds of the same fetch with no job around it, from the first connection to the tested checksum."""
    ours, theirs, step, listener = Vault(), Vault(), Checkpoint(1, 1), listen("127.0.0.1", 0)
    ours.prefaulted, theirs.prefaulted = [Buffer(size, touched=True)], [Buffer(size, touched=True)]
    slot = theirs.reserve(1, 0, step, size)
    theirs.fill(1, slot, await slot.buffer.checksum())
    tasks, service = Tasks(print), VaultService(theirs, Notifier())
    server = PeerServer(listener, "b", tasks)
    server.set_key("key")
    server.route(FetchShard, service.fetch)
    server.route(Attach, service.attach)
    with contextlib.closing(Pool("key")) as pool:
        began = time.perf_counter()
        assert await ShardClient(ours, pool).fetch(Peer("b", "b", "127.0.0.1", port_of(listener), 1), 1, 0, step)
        seconds = time.perf_counter() - began
    await tasks.close()
    return seconds


def near_loopback(what: str, timed: Callable[[], float]) -> bool:
    """In turns with raw loopback, of whose two forms the faster counts."""
    size = RESTORED << 20
    trials = timed, lambda: loopback(size, 1), lambda: loopback(size, count_for(size))
    rates: list[list[float]] = [[] for _ in trials]
    for _ in range(ROUNDS):
        for trial, series in zip(trials, rates, strict=True):
            eventually(lambda: not unfreed(), "the last trial's buffers to be freed")
            series.append(size / trial() / 1e9)
    ours, one, several = rates
    print(f"{what} {spread(ours, 'GB/s')}")
    print(f"raw loopback: one connection {spread(one, 'GB/s')}; {count_for(size)} of them {spread(several, 'GB/s')}")
    share = statistics.median(ours) / max(statistics.median(one), statistics.median(several))
    return verdict(f"{share:.2f} of raw loopback; the target is {SHARE_OF_LOOPBACK}", share >= SHARE_OF_LOOPBACK)


def fetching() -> list[bool]:
    return [near_loopback("a fetch alone", lambda: asyncio.run(fetch_alone(RESTORED << 20)))]


def restoring() -> list[bool]:
    growths: list[int] = []

    def timed() -> float:
        seconds, growth = fetch()
        growths.append(growth)
        return seconds

    is_fast = near_loopback("a restore from a peer", timed)
    size, growth = RESTORED << 20, max(growths)
    return [
        is_fast,
        verdict(
            f"State raises a worker's peak memory by {growth / 2**20:.1f} MiB at most", growth < SECOND_COPY * size
        ),
    ]


def main() -> int:
    parts = {part.__name__: part for part in (against_dcp, overhead, checks, fetching, restoring)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    results = [held for name, part in parts.items() if only in (None, name) for held in part()]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
