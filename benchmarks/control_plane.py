"""What a job of 16, 128 and 1,024 agents asks of etcd: in a reformation, at rest, and over an hour's seals.

The agents are production `Membership`s without workers. The three that run the engine share this process, the rest
share two others, and each victim has one of its own. Every count is etcd's, from its /metrics.
"""

import argparse
import asyncio
import contextlib
import json
import math
import multiprocessing
import os
import platform
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from benchmarks.common import verdict
from phalanx_launcher.observe.tally import MAX_MARKS, PERIOD, Tally
from phalanx_train.protocol.records import encode
from phalanx_train.protocol.upkeep import ENGINES
from phalanx_train.store.types import Put, Span, Txn, unchanged
from tests.engine.crowd import LAST_STEP, WORKERS, Cast, Extra, meter
from tests.harness.etcd import Etcd
from tests.harness.machine import tool

DEFAULT_TTL = 5
CROWD = 128  # agents that rest at the default TTL, each taking 0.2% of a core from etcd. More get a longer one
LONG_TTL = 3600  # so that a reformation's counts have nothing periodic in them
SETTLE = 1.0  # seconds for a victim's neighbours to connect to it
FAULTS, HOSTS, HOUR, TARGET = 3, 2, 3600, 2048
TIMEOUT = 300
COUNTS = ("requests", "messages_out", "bytes_in", "bytes_out", "writes")
LOADS = (*COUNTS, "cpu_seconds")
SLACK = 1.25  # on the cost for each agent: how many engines send a decision varies from run to run

Figures = dict[str, Any]


def serve(cast: Cast, indices: Sequence[int], pipe: Connection) -> None:
    """Run some agents. Asked for an epoch, answer once all of them have seen it run."""

    async def run() -> None:
        extras = [await Extra(cast, index).join() for index in indices]
        pipe.send("joined")
        while True:
            epoch = await asyncio.to_thread(pipe.recv)
            await asyncio.gather(*(extra.sees(epoch, timeout=TIMEOUT) for extra in extras))
            pipe.send(epoch)

    asyncio.run(run())


class Host:
    def __init__(self, cast: Cast, indices: Sequence[int]) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["benchmarks.common", "phalanx_launcher.observe.tally", "tests.engine.crowd"])
        self._pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(cast, indices, theirs), daemon=True)
        self.process.start()
        theirs.close()

    async def answer(self) -> None:
        assert await asyncio.to_thread(self._pipe.poll, TIMEOUT), "a host of agents does not answer"
        self._pipe.recv()

    async def sees(self, epoch: int) -> None:
        self._pipe.send(epoch)
        await self.answer()

    @property
    def cpu_seconds(self) -> float:
        return sum(psutil.Process(self.process.pid).cpu_times()[:2])

    def close(self) -> None:
        self.process.kill()
        self.process.join(TIMEOUT)


class Trial:
    def __init__(self, etcd: Etcd, size: int, lease_ttl: int) -> None:
        self._etcd = etcd
        self._cast = Cast(etcd.endpoint, "node", size, lease_ttl)
        self._engines: list[Extra] = []
        self._hosts: list[Host] = []
        self._victims: list[Host] = []

    async def at_rest(self) -> Figures:
        async with self._running():
            before = await self._meter()
            await asyncio.sleep(max(self._cast.lease_ttl, 10))
            spent = _between(before, await self._meter())
        steady = {name: spent[name] / spent["seconds"] for name in LOADS}
        return {"steady_lease_ttl": self._cast.lease_ttl, "steady_per_second": steady}

    async def at_work(self) -> Figures:
        async with self._running() as start:
            each = [await self._reform(epoch) for epoch in range(1, FAULTS + 1)]
            hour = await self._play_an_hour()
        median = {name: statistics.median(figures[name] for figures in each) for name in each[0]}
        return {"start": start, "reformations": each, "reformation": median, "hour_of_seals_played_fast": hour}

    @contextlib.asynccontextmanager
    async def _running(self) -> AsyncIterator[Figures]:
        try:
            yield await self._start()
        finally:
            await asyncio.gather(*(extra.membership.runtime.tasks.close() for extra in self._engines))
            for host in (*self._hosts, *self._victims):
                host.close()
            await asyncio.gather(*(extra.client.leave(0) for extra in self._engines))

    async def _start(self) -> Figures:
        cast, size, before = self._cast, self._cast.size, await self._meter()
        for index in range(ENGINES):
            self._engines.append(Extra(cast, index))
            await self._engines[-1].join()
        doomed = [size * (each + 1) // (FAULTS + 1) for each in range(FAULTS)]
        others = [index for index in range(ENGINES, size) if index not in doomed]
        self._hosts = [Host(cast, others[each::HOSTS]) for each in range(HOSTS)]
        self._victims = [Host(cast, [index]) for index in doomed]
        await asyncio.gather(*(host.answer() for host in (*self._hosts, *self._victims)))
        await self._all_see(1)
        self._hosts.append(Host(cast, range(size, size + FAULTS)))  # the spares
        await self._hosts[-1].answer()
        return _between(before, await self._meter())

    async def _reform(self, epoch: int) -> Figures:
        """From a node's SIGKILL until every agent has seen the next epoch run."""
        await asyncio.sleep(SETTLE)
        first = self._engines[0]
        sealed, members = await first.seal(), first.membership.view.job.members
        before, ours, theirs = await self._meter(), time.process_time(), self._crowd_cpu()
        killed = time.monotonic()
        self._victims[0].process.kill()
        assert await first.membership.view.notifier.until(lambda: first.membership.view.is_over, TIMEOUT)
        detected = time.monotonic()
        assert await first.membership.view.notifier.until(lambda: first.membership.view.job.epoch > epoch, TIMEOUT)
        committed = time.monotonic()
        self._victims.pop(0).close()
        await self._all_see(epoch + 1)
        ran = time.monotonic()
        spent, job = _between(before, await self._meter()), first.membership.view.job
        assert job.restore == sealed and len(set(job.members) - set(members)) == 1
        return {name: spent[name] for name in LOADS} | {
            "kill_to_detect_seconds": detected - killed,
            "detect_to_commit_seconds": committed - detected,
            "commit_to_run_seconds": ran - committed,
            "engine_cpu_seconds": (time.process_time() - ours) / ENGINES,
            "agent_cpu_seconds": (self._crowd_cpu() - theirs) / (self._cast.size - ENGINES),
            "record_bytes": len(encode(job)),
        }

    async def _play_an_hour(self) -> Figures:
        """A seal for each second and a tally for each of its periods, as fast as etcd takes them.

        The engines are stopped and the manifest is short: either would slow the play, and neither changes its size.
        """
        await asyncio.gather(*(extra.membership.runtime.tasks.close() for extra in self._engines))
        first = self._engines[0]
        store, keys, job = first.membership.store, first.membership.view.keys, first.membership.view.job
        marks = tuple((LAST_STEP + each, each * 112.3456789012345) for each in range(MAX_MARKS))
        before, previous = await self._settled_meter(), None
        for second in range(HOUR):
            previous = await first.seal(LAST_STEP + second, previous, ranks=1)
            if second % PERIOD == 0:
                tally = encode(Tally(run=job.run, epoch=job.epoch, began=time.time(), at=time.time(), marks=marks))
                guard = unchanged(keys.job, first.membership.view.seen.revision)
                assert await store.transact(Txn((guard,), (Put(keys.tally, tally),)))
        after = await self._settled_meter()
        self._etcd.call("kv/compaction", revision=(await store.read(Span(keys.tally))).revision, physical=True)
        return {
            "seals": HOUR,
            "played_in_seconds": after["seconds"] - before["seconds"],
            "db_growth_bytes": after["db_bytes"] - before["db_bytes"],
            "db_bytes": after["db_bytes"],
            "db_bytes_compacted": (await self._settled_meter())["db_bytes"],
            "etcd_rss_bytes": after["rss_bytes"],
        }

    async def _all_see(self, epoch: int) -> None:
        elsewhere = (host.sees(epoch) for host in (*self._hosts, *self._victims))
        await asyncio.gather(*elsewhere, *(extra.sees(epoch, timeout=TIMEOUT) for extra in self._engines))

    def _crowd_cpu(self) -> float:
        return sum(host.cpu_seconds for host in self._hosts)

    async def _meter(self) -> Figures:
        return await asyncio.to_thread(meter, self._etcd) | {"seconds": time.monotonic()}

    async def _settled_meter(self) -> Figures:
        """etcd counts its pages when it commits a batch, and frees them one batch later."""
        for _ in range(3):
            await self._engines[0].membership.store.transact(Txn((), (Put("/nudge", b""),)))
            await asyncio.sleep(0.2)
        return await self._meter()


def _between(before: Figures, after: Figures) -> Figures:
    return {name: after[name] - before[name] for name in (*LOADS, "seconds")}


def estimate(trials: Sequence[Figures]) -> Figures:
    """Not measured: each figure of the largest job, in proportion to the nodes, and at rest to the renewals."""
    largest = trials[-1]
    scale, haste = TARGET / largest["agents"], largest["steady_lease_ttl"] / DEFAULT_TTL
    steady = {name: rate * scale * haste for name, rate in largest["steady_per_second"].items()}
    hour = largest["hour_of_seals_played_fast"]
    return {
        "agents": TARGET,
        "lease_ttl": DEFAULT_TTL,
        "reformation": {name: largest["reformation"][name] * scale for name in (*LOADS, "record_bytes")},
        "steady_per_second": steady,
        "db_growth_bytes_per_hour": hour["db_growth_bytes"],
        "db_bytes_compacted": hour["db_bytes_compacted"] * scale,
        "etcd_rss_bytes": hour["etcd_rss_bytes"] * scale,
    }


@contextlib.contextmanager
def fresh_etcd() -> Iterator[Etcd]:
    with tempfile.TemporaryDirectory() as folder, Etcd(Path(folder), 1) as etcd:
        yield etcd


def summary(trial: Figures) -> str:
    reformation, hour, steady = trial["reformation"], trial["hour_of_seals_played_fast"], trial["steady_per_second"]
    return (
        f"{trial['agents']} agents: a reformation takes {reformation['requests']:.0f} requests, "
        f"{(reformation['bytes_in'] + reformation['bytes_out']) / 1e6:.2f} MB, and "
        f"{reformation['detect_to_commit_seconds']:.3f} s from Detect to Commit; "
        f"an hour's seals add {hour['db_growth_bytes'] / 1e6:.1f} MB; "
        f"at rest, with a TTL of {trial['steady_lease_ttl']} s, {steady['requests']:.0f} requests a second"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[16, 128, 1024], help="of the gang; 16 or more each")
    parser.add_argument("--json", type=Path, default=Path("build/control_plane.json"), help="where the figures go")
    arguments = parser.parse_args()
    if min(arguments.sizes) < 16:
        parser.error("a gang needs 16 agents or more")
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

    load, trials = os.getloadavg()[0], []
    for size in sorted(set(arguments.sizes)):
        with fresh_etcd() as etcd:
            work = asyncio.run(Trial(etcd, size, LONG_TTL).at_work())
        trials.append({"agents": size} | work)
        with fresh_etcd() as etcd:
            trials[-1] |= asyncio.run(Trial(etcd, size, DEFAULT_TTL * math.ceil(size / CROWD)).at_rest())
        print(summary(trials[-1]), flush=True)
    report = {
        "etcd": subprocess.run([tool("etcd"), "--version"], capture_output=True, text=True).stdout.splitlines()[0],
        "python": platform.python_version(),
        "cores": os.cpu_count(),
        "load_before": load,
        "workers_per_agent": WORKERS,
        "measured": trials,
        "estimate": estimate(trials),
    }
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    arguments.json.write_text(json.dumps(report, indent=2) + "\n")

    results = []
    for name in COUNTS if len(trials) > 1 else ():
        least, *larger = each = [trial["reformation"][name] / trial["agents"] for trial in trials]
        claim = f"{name} for each agent in a reformation: {', '.join(f'{value:.1f}' for value in each)}"
        results.append(verdict(f"{claim}; the target is {SLACK} times the first", max(larger) <= SLACK * least))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
