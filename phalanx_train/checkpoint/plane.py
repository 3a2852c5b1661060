"""A node's part in the job's checkpoints, from a worker's snapshot to its seal, and back on a restore."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from msgspec.structs import replace

from phalanx_train.aio import Tasks
from phalanx_train.checkpoint.messages import Acknowledge, FetchShard, PutShard, Settled
from phalanx_train.checkpoint.restock import RETRY_INTERVAL, PlaneError, holders_of, obtain, replicated_ranks
from phalanx_train.checkpoint.sealer import Sealer
from phalanx_train.checkpoint.transfer import Courier, VaultService, fenced, verified
from phalanx_train.checkpoint.vault import Slot, Vault
from phalanx_train.engine.membership import Membership
from phalanx_train.errors import StaleEpochError
from phalanx_train.net.frames import Connection
from phalanx_train.net.peers import PeerServer, Pool
from phalanx_train.protocol.records import START, Checkpoint, Fault, Job, Peer, Seal, Source, decode
from phalanx_train.store.types import StoreUnavailableError

log = logging.getLogger(__name__)

T = TypeVar("T")


class Plane:
    """What lasts for the agent's life: the vault's service, and its duties while the node is a spare."""

    def __init__(self, membership: Membership, vault: Vault) -> None:
        self._membership = membership
        self._vault = vault
        self._current: EpochPlane | None = None

    def serve(self, peers: PeerServer) -> None:
        service = VaultService(self._vault, self._membership.bell)
        peers.route(PutShard, fenced(service.put))
        peers.route(FetchShard, fenced(service.fetch))
        peers.route(Acknowledge, fenced(self._acknowledge))

    def enter(self, job: Job, on_settled: Callable[[int], None]) -> "EpochPlane":
        self._current = EpochPlane(self._membership, self._vault, job, on_settled)
        self._membership.bell.ring()
        return self._current

    async def _acknowledge(self, connection: Connection, request: Acknowledge) -> None:
        token = request.checkpoint.epoch
        await self._membership.bell.until(lambda: self._vault.over >= token or self._sealer(token))
        self._vault.check(token)
        if sealer := self._sealer(token):
            await connection.send(Settled(await sealer.acknowledge(request)))

    def _sealer(self, epoch: int) -> Sealer | None:
        sealer = self._current.sealer if self._current else None
        return sealer if sealer and sealer.epoch == epoch else None

    async def stand_by(self) -> None:
        """As a keeper, catch up with the newest seal. As a released node, hold on until there is a successor."""
        membership = self._membership
        while True:
            job = membership.job
            if job.phase.active and membership.me not in job.members:
                with contextlib.suppress(StoreUnavailableError):
                    if membership.me in job.keepers:
                        await membership.bell.unless(lambda: self._vault.over >= job.epoch, self._catch_up(job))  # noqa: B023
                    elif self._vault.nbytes and (sealed := await self._sealed()):
                        self._vault.drop_before(sealed[0])
            await membership.bell.until(lambda: membership.job is not job, job.spec.lease_ttl)  # noqa: B023

    async def _catch_up(self, job: Job) -> None:
        """Fetch what was restored or sealed before the members knew of this keeper."""
        me = self._membership.me
        await self._membership.bell.until(lambda: self._vault.epoch >= job.epoch)
        if not (sealed := await self._sealed()) or sealed[-1].epoch > job.epoch:
            return
        if sealed[-1].epoch == job.epoch:
            owners = tuple(Source(member, tuple(job.ranks(member))) for member in job.members)
            job = replace(job, restore=sealed[-1], sources=owners)
        with contextlib.closing(Pool(job.key)) as pool, contextlib.suppress(PlaneError, StaleEpochError):
            for rank in replicated_ranks(job, me):
                if not self._vault.find(rank, job.restore):
                    await obtain(self._vault, Courier(self._vault, pool), job, me, rank)

    async def _sealed(self) -> list[Checkpoint]:
        """Oldest first."""
        seals = await self._membership.store.read(self._membership.keys.seals)
        return [decode(entry.key, entry.value, Seal).checkpoint for entry in seals.entries]


class EpochPlane:
    """What lasts for one epoch in which the node has ranks."""

    def __init__(self, membership: Membership, vault: Vault, job: Job, on_settled: Callable[[int], None]) -> None:
        self._membership = membership
        self._vault = vault
        self._job = job
        self._on_settled = on_settled
        self._index = job.members.index(membership.me)
        self._ranks = job.ranks(membership.me)
        self._tasks = Tasks(self._failed)
        self._pool = Pool(job.key)
        self._courier = Courier(vault, self._pool)
        self._restored: dict[int, Slot] = {}
        self._stored: dict[Checkpoint, dict[int, str]] = {}
        self._last_step: dict[int, int] = {}  # of each rank's latest snapshot
        self._closed = False
        self.stocked = job.restore == START
        self.sealer = Sealer(membership, vault, job, self._tasks) if self._index == 0 else None
        if not self.stocked:
            self._tasks.spawn(self._stock())

    async def restored(self, rank: int) -> Slot | None:
        """The rank's shard of the checkpoint to restore, or None at the start."""
        if self._job.restore == START:
            return None
        await self._membership.bell.until(lambda: rank in self._restored or self._is_over())
        self._vault.check(self._job.epoch)
        return self._restored.pop(rank)

    async def reserve(self, rank: int, step: int, size: int) -> Slot | None:
        """A slot for a snapshot, once the rank's last one is settled. None if the job is stopping."""
        last = self._last_step.get(rank, 0)

        def is_settled() -> bool:
            return self._vault.keep.as_of.step >= last or self._closed or self._is_over()

        while not await self._membership.bell.until(is_settled, 2 * self._job.spec.lease_ttl):
            if late := [other for other in self._ranks if self._last_step.get(other, 0) < last]:
                log.warning("step %d still lacks rank %d's shard; does every rank call commit()?", last, late[0])
                await self._membership.bell.until(is_settled)
        self._vault.check(self._job.epoch)
        if self._closed:
            return None
        self._last_step[rank] = step
        return self._vault.reserve(self._job.epoch, rank, Checkpoint(self._job.epoch, step), size)

    def written(self, slot: Slot) -> None:
        """The worker has finished with its slot. One that dies first leaves it unfilled, and it is never sealed."""
        if not self._closed:
            self._tasks.spawn(self._store(slot))

    async def close(self) -> None:
        self._closed = True
        self._membership.bell.ring()
        await self._tasks.close()
        self._pool.close()
        self._restored.clear()

    def _is_over(self) -> bool:
        return self._vault.over >= self._job.epoch

    def _failed(self, error: BaseException) -> None:
        if isinstance(error, StaleEpochError):
            self._vault.fence(self._job.epoch)
            self._membership.bell.ring()
        elif isinstance(error, PlaneError):
            self._membership.propose(error.fault, str(error))
        else:
            self._membership.fail(error)

    async def _stock(self) -> None:
        """Our own shards first, since workers wait for them; then the replicas (rule 5)."""
        me = self._membership.me
        for rank in (*self._ranks, *replicated_ranks(self._job, me)):
            slot = await obtain(self._vault, self._courier, self._job, me, rank)
            if rank in self._ranks:
                self._restored[rank] = slot
                self._membership.bell.ring()
        self.stocked = True
        self._membership.bell.ring()

    async def _store(self, slot: Slot) -> None:
        checksum = await slot.buffer.checksum()
        self._vault.fill(self._job.epoch, slot, checksum)
        await self._replicate(slot)
        stored = self._stored.setdefault(slot.checkpoint, {})
        stored[slot.rank] = checksum
        if len(stored) == len(self._ranks):
            request, sealer = Acknowledge(slot.checkpoint, self._stored.pop(slot.checkpoint)), self._job.members[0]
            keep = await self._insist(sealer, lambda: self._courier.acknowledge(sealer, request))
            self._vault.settle(keep)
            self._on_settled(keep.as_of.step)
            self._membership.bell.ring()

    async def _replicate(self, slot: Slot) -> None:
        """Copy a shard to its holders. Keepers come and go within an epoch, so they are looked up afresh."""

        def holders() -> list[Peer]:
            job = self._membership.job
            return holders_of(job if job.epoch == self._job.epoch else self._job, self._index)

        async def put(peer: Peer) -> None:
            try:
                await self._courier.put(peer, slot)
            except OSError:
                if not await verified(self._vault, slot.rank, slot.checkpoint):
                    raise PlaneError(Fault.RETRY, f"the only copy of rank {slot.rank}'s snapshot is corrupt") from None
                raise

        async def copy_to(peer: Peer) -> None:
            copying = self._insist(peer, lambda: put(peer))
            await self._membership.bell.unless(lambda: peer not in holders(), copying)

        for peer in holders():
            await copy_to(peer)

    async def _insist(self, peer: Peer, attempt: Callable[[], Awaitable[T]]) -> T:
        """Try until it works. A dead peer ends the epoch, and this with it; a broken link ends the job."""
        started, warned, spec = time.monotonic(), False, self._job.spec
        while True:
            try:
                return await attempt()
            except OSError as error:
                waited = time.monotonic() - started
                problem = f"cannot reach {peer.node} at {peer.host}, port {peer.port} ({error!r})"
                if waited > spec.join_timeout:
                    raise PlaneError(Fault.CUT_OFF, f"for {waited:.0f} s, {problem}") from None
                if waited > 2 * spec.lease_ttl and not warned:
                    warned = True
                    log.warning("%s; no checkpoint can be sealed until it answers", problem)
                await asyncio.sleep(min(RETRY_INTERVAL + waited / 10, 1.0))
