"""Agents without workers or shards: the production `JobClient`, and what the launcher would tell it."""

import re
import urllib.request
from dataclasses import dataclass

from phalanx_train.checkpoint.fetch import replicated_ranks
from phalanx_train.engine.client import JobClient
from phalanx_train.engine.membership import EmptyHolder
from phalanx_train.engine.settings import Settings
from phalanx_train.protocol import agent as actions
from phalanx_train.protocol.records import Checkpoint, Holding, Phase, Spec
from phalanx_train.protocol.upkeep import ENGINES
from phalanx_train.store.endpoint import Endpoint
from tests.harness.machine import TIMEOUT

WORKERS, PER_RACK, PER_BLOCK = 8, 16, 256
LAST_STEP = 10**6  # of every epoch, so that an agent knows what to say it holds


class LongTimeoutSettings(Settings):
    """Agents that share a core wait for each other, and a request that timed out would be counted twice."""

    request_timeout = TIMEOUT


def checksums(checkpoint, ranks):
    return {rank: f"{hash((checkpoint.epoch, rank)) % 2**64:016x}" for rank in ranks}


@dataclass(frozen=True)
class Cast:
    """One job. Its nodes have names of their own, in racks of 16. The first three are apart, to stay engines."""

    endpoint: str
    job_id: str
    size: int
    lease_ttl: int

    def settings(self, index):
        spec = Spec("0", self.size, self.size, lease_ttl=self.lease_ttl)
        block = f"own{index}" if index < ENGINES else index // PER_BLOCK
        return LongTimeoutSettings(
            Endpoint.parse(self.endpoint),
            self.job_id,
            spec,
            WORKERS,
            node=f"{self.job_id}-{index:04}",
            shared=True,
            path=(f"block{block}", f"rack{index // PER_RACK:03}"),
            local_addr="127.0.0.1",
        )


class Extra(EmptyHolder):
    """It stops and starts at once, and says that it holds the shards that a real vault would."""

    def __init__(self, cast, index):
        super().__init__()
        self.client = JobClient(cast.settings(index), self)
        self.membership = None
        self._placed = None

    async def join(self):
        self.membership = await self.client.join()
        self.membership.start()
        self.membership.runtime.tasks.spawn(self._take_part())
        return self

    async def sees(self, epoch, timeout=TIMEOUT):
        membership = self.membership

        def has_come():
            return (membership.view.job.epoch, membership.view.job.phase) == (epoch, Phase.RUN)

        await membership.view.notifier.until(lambda: membership.view.error or has_come(), timeout)
        assert not membership.view.error and has_come(), (
            membership.view.error,
            membership.view.job.phase,
            membership.view.job.reason,
        )

    async def seal(self, step=LAST_STEP, previous=None, ranks=None):
        membership, job = self.membership, self.membership.view.job
        checkpoint = Checkpoint(job.epoch, step)
        manifest = checksums(checkpoint, range(ranks or job.world_size))
        txn = actions.seal(
            membership.view.keys, membership.view.seen, checkpoint, manifest, previous or job.restore, 1 << 30
        )
        assert await membership.store.transact(txn)
        return checkpoint

    def holdings(self):
        if (job := self._placed) is None:
            return ()
        checkpoint, me = Checkpoint(job.epoch, LAST_STEP), self.membership.view.me
        return (Holding(checkpoint, checksums(checkpoint, [*job.ranks(me), *replicated_ranks(job, me)])),)

    async def _take_part(self):
        membership = self.membership
        while not (job := await membership.next_epoch()).phase.final:
            self._placed = job
            membership.reporter.ready(job.epoch)
            await membership.runtime.until(lambda: membership.view.is_over)


def meter(etcd):
    """What the first member has counted. Bytes are gRPC's, before the JSON gateway."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://127.0.0.1:{etcd.ports[0]}/metrics", timeout=TIMEOUT) as response:
        text = response.read().decode()

    def total(name):
        values = re.findall(rf"^{name}(?:{{.*}})? (\S+)$", text, re.MULTILINE)
        assert values, f"etcd has no metric {name}"
        return sum(map(float, values))

    return {
        "requests": total("grpc_server_msg_received_total"),
        "messages_out": total("grpc_server_msg_sent_total"),  # answers, and what watches deliver
        "bytes_in": total("etcd_network_client_grpc_received_bytes_total"),
        "bytes_out": total("etcd_network_client_grpc_sent_bytes_total"),
        "writes": total("etcd_server_proposals_committed_total"),
        "cpu_seconds": total("process_cpu_seconds_total"),
        "db_bytes": total("etcd_mvcc_db_total_size_in_use_in_bytes"),
        "rss_bytes": total("process_resident_memory_bytes"),
    }
