"""A shard of 1 GiB written to and read from MinIO on loopback, beside obstore's own concurrent transfer."""

import argparse
import asyncio
import concurrent.futures
import mmap
import multiprocessing
import os
import random
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import obstore.store
import xxhash

from benchmarks.common import spread, verdict
from phalanx_train.checkpoint.cold.backend import open_backend
from phalanx_train.shards.buffer import Buffer
from tests.harness.s3 import MinIO, inherited_settings

SHARD_BYTES, ROUNDS = 1 << 30, 5
SHARE_OF_RATE, EXTRA_MIB = 0.7, 256
OBSTORE_PART_BYTES, OBSTORE_PARTS_AT_ONCE = 5 << 20, 12  # the defaults of its `put`
BLOCK_BYTES = 1 << 20

Transfer = Callable[[], object]
Prepare = Callable[[str, memoryview], Transfer]


def fill(shard: memoryview) -> None:
    """Random bytes, with each block's number at its start."""
    block = random.Random(0).randbytes(BLOCK_BYTES)
    for start in range(0, len(shard), BLOCK_BYTES):
        shard[start : start + BLOCK_BYTES] = block
        shard[start : start + 8] = (start + 1).to_bytes(8)


def our_write(url: str, shard: memoryview) -> Transfer:
    place = open_backend(url)
    return lambda: place.write("folder", "shard", shard)


def our_read(url: str, shard: memoryview) -> Transfer:
    place = open_backend(url)
    return lambda: place.read("folder", "shard", shard)


def obstore_write(url: str, shard: memoryview) -> Transfer:
    store = obstore.store.from_url(url)
    return lambda: store.put("folder/shard", shard)


def obstore_read(url: str, shard: memoryview) -> Transfer:
    """It drops each range as it arrives, so it copies nothing and touches no fresh memory."""
    store, starts = obstore.store.from_url(url), iter(range(0, len(shard), OBSTORE_PART_BYTES))

    async def get_ranges() -> int:
        return sum(
            [len(await store.get_range_async("folder/shard", start=s, length=OBSTORE_PART_BYTES)) for s in starts]
        )

    async def get_all() -> None:
        assert sum(await asyncio.gather(*(get_ranges() for _ in range(OBSTORE_PARTS_AT_ONCE)))) == len(shard)

    return lambda: asyncio.run(get_all())


def mebibytes(field: str) -> float:
    match = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert match
    return int(match[1]) / 1024


def measure(prepare: Prepare, url: str, descriptor: int) -> tuple[float, float]:
    """The rate in MB/s, and the peak of resident memory in MiB over that before. The shard's pages are there before."""
    shard = memoryview(mmap.mmap(descriptor, SHARD_BYTES, mmap.MAP_SHARED | mmap.MAP_POPULATE))
    transfer = prepare(url, shard)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, began = mebibytes("VmRSS"), time.perf_counter()
    transfer()
    return SHARD_BYTES / 1e6 / (time.perf_counter() - began), mebibytes("VmHWM") - before


def trial(prepare: Prepare, url: str, shard: Buffer) -> tuple[float, float]:
    """In a new process, so that no transfer reuses the memory or the connections of another."""
    if prepare is our_read:
        expected = xxhash.xxh3_64_digest(shard.view)
        for start in range(0, shard.size, BLOCK_BYTES):
            shard.view[start : start + 8] = bytes(8)
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        rate, memory = pool.submit(measure, prepare, url, shard.fd).result()
    assert prepare is not our_read or xxhash.xxh3_64_digest(shard.view) == expected
    print(f"       {prepare.__name__}: {rate:.0f} MB/s, {memory:.0f} MiB", flush=True)
    return rate, memory


def compare(name: str, ours: Prepare, theirs: Prepare, url: str, shard: Buffer, rounds: int) -> bool:
    results: dict[Prepare, list[tuple[float, float]]] = {ours: [], theirs: []}
    for turn in range(rounds):
        for prepare in (theirs, ours)[:: -1 if turn % 2 else 1]:
            results[prepare].append(trial(prepare, url, shard))
    (rates, memory), (their_rates, their_memory) = (zip(*results[each], strict=True) for each in (ours, theirs))
    shares = [rate / their_rate for rate, their_rate in zip(rates, their_rates, strict=True)]
    print(f"{name}: ours {spread(rates, 'MB/s')}; obstore's {spread(their_rates, 'MB/s')}")
    print(f"{name}: obstore's extra memory is {max(their_memory):.0f} MiB at most")
    fast = statistics.median(shares) >= SHARE_OF_RATE
    return all(
        [
            verdict(f"{name}: {spread(shares, 'times')} obstore's rate; the target is {SHARE_OF_RATE}", fast),
            verdict(
                f"{name}: {spread(memory, 'MiB')} of extra memory; the limit is {EXTRA_MIB}", max(memory) < EXTRA_MIB
            ),
        ]
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--only", choices=("write", "read"))
    flags = parser.parse_args()
    print(f"obstore {obstore.__version__}; the load average is {os.getloadavg()[0]:.1f}")
    with tempfile.TemporaryDirectory() as folder, MinIO(Path(folder)) as server:
        for variable in inherited_settings():
            del os.environ[variable]
        os.environ.update(server.env)
        shard, results = Buffer(SHARD_BYTES, touched=True), []
        fill(shard.view)
        if flags.only == "read":
            trial(our_write, server.url, shard)
        else:
            results.append(compare("write", our_write, obstore_write, server.url, shard, flags.rounds))
        if flags.only != "write":
            results.append(compare("read", our_read, obstore_read, server.url, shard, flags.rounds))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
