"""The longest that an agent's event loop is held while 8 GiB of shards are made, sent and freed."""

import argparse
import asyncio
import contextlib
import os
import socket
import sys
import threading
import time
from collections.abc import Iterator

from benchmarks.common import WORKLOADS, fresh_job, verdict
from phalanx_train.checkpoint.messages import Attach, FetchShard, PutShard
from phalanx_train.checkpoint.transfer import ShardClient, VaultService
from phalanx_train.checkpoint.vault import Vault
from phalanx_train.net.address import listen, port_of
from phalanx_train.net.peers import PeerServer, Pool
from phalanx_train.protocol.records import START, Checkpoint, Peer
from phalanx_train.shards.buffer import Buffer, unfreed
from phalanx_train.util.aio import Notifier, Tasks, in_background

GIB, SHARDS = 1 << 30, 4  # they are sent twice
STEPS, MIB = 8, 512  # on each of two nodes
LIMIT, TICK = 0.05, 0.002  # seconds


def held(what: str, seconds: float) -> bool:
    return verdict(
        f"{what}: held for {1000 * seconds:.0f} ms at most; the limit is {1000 * LIMIT:.0f}", seconds <= LIMIT
    )


async def _vaults() -> list[bool]:
    ours, theirs, step, results, longest = Vault(), Vault(), Checkpoint(1, 1), [], 0.0

    async def tick() -> None:
        """It maps memory too, as `malloc` does, which waits while another thread unmaps some."""
        nonlocal longest
        while True:
            began = time.perf_counter()
            await asyncio.sleep(TICK)
            Buffer(1)
            longest = max(longest, time.perf_counter() - began - TICK)

    async def report(what: str) -> None:
        nonlocal longest
        while await asyncio.sleep(2 * TICK, True) and unfreed():
            pass
        results.append(held(what, longest))
        longest = 0.0

    async def replicate(rank: int) -> None:
        slot = ours.reserve(1, rank, step, GIB)
        ours.fill(1, slot, await slot.buffer.checksum())
        await shard_client.put(peer, slot)

    async def prime(size: int) -> None:
        for _ in range(SHARDS):
            ours.prefaulted.append(await in_background(Buffer, size, True))

    errors: list[BaseException] = []
    tasks, listener, service = Tasks(errors.append), listen("127.0.0.1", 0), VaultService(theirs, Notifier())
    peer, server = Peer("b", "b", "127.0.0.1", port_of(listener), 1), PeerServer(listener, "b", tasks)
    server.set_key("key")
    server.route(PutShard, service.put)
    server.route(FetchShard, service.fetch)
    server.route(Attach, service.attach)
    theirs.begin(1, START)
    tasks.spawn(tick())
    with contextlib.closing(Pool("key")) as pool:
        shard_client = ShardClient(ours, pool)
        await prime(GIB)
        await report(f"{SHARDS} GiB are touched")
        await asyncio.gather(*map(replicate, range(SHARDS)))
        await report("they are checksummed, and replicated into new memory")
        ours.drop_before(Checkpoint(1, 2))
        await prime(GIB + GIB // 4)
        await report("they are freed while larger buffers are touched")
        assert all(await asyncio.gather(*(shard_client.fetch(peer, 1, rank, step) for rank in range(SHARDS))))
        await report("they are restored into those, which are trimmed")
    assert ours.resident + theirs.resident == 2 * SHARDS * GIB
    for vault in (ours, theirs):
        vault.drop_before(Checkpoint(1, 2))
    await report(f"{2 * SHARDS} GiB are freed at once")
    await tasks.close()
    assert not errors
    return results


def vaults() -> list[bool]:
    """Both ends of every transfer share one loop, on which a timer measures how late it is."""
    return asyncio.run(_vaults())


@contextlib.contextmanager
def greetings(peer: Peer) -> Iterator[list[float]]:
    """The seconds that an agent takes to greet each of a series of callers, for which its loop must turn twice."""
    waits: list[float] = []
    done = threading.Event()

    def call() -> None:
        while not done.wait(5 * TICK):
            with socket.create_connection((peer.host, peer.port)) as sock:
                began = time.perf_counter()
                sock.recv(1024)
                waits.append(time.perf_counter() - began)

    caller = threading.Thread(target=call)
    caller.start()
    try:
        yield waits
    finally:
        done.set()
        caller.join()


def agents() -> list[bool]:
    """Two members and a spare of a real job, timed from outside."""
    with fresh_job() as job, contextlib.ExitStack() as stack:
        first, last = job.points.hold("idle", step=1), job.points.hold("finished")
        job.configure(WORKLOADS / "growing.py", STEPS, MIB, snapshot_every=1, nnodes=2)
        nodes = job.gang("ab", "c")
        first.reached(2)
        job.warm(*nodes)
        live = job.view().live
        waits = {node.name: stack.enter_context(greetings(live[job.named(node.name)].peer)) for node in nodes}
        first.release()
        for step in range(2, STEPS + 1):  # each wait has its own time limit
            job.points.wait("idle", 2, step=step)
        last.reached(2)
        job.sealed(STEPS)
        assert len(nodes[2].shard_buffers()) == 2, "the spare has touched no memory"
    roles = {"a": "the first member", "b": "the second", "c": "the spare"}
    return [held(f"{roles[name]}, in {len(each)} calls", max(each)) for name, each in waits.items()]


def main() -> int:
    parts = {part.__name__: part for part in (vaults, agents)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    print(f"the load is {os.getloadavg()[0]:.1f}")
    results = [holds for name, part in parts.items() if only in (None, name) for holds in part()]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
