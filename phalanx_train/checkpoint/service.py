"""A node's part in the job's checkpoints, for as long as its agent lives."""

import contextlib
import logging
from collections.abc import Callable

from msgspec.structs import replace

from phalanx_train.checkpoint.cold.writer import ColdWriter
from phalanx_train.checkpoint.epoch import EpochCheckpointer
from phalanx_train.checkpoint.fetch import CheckpointError, inherited_ranks, obtain
from phalanx_train.checkpoint.messages import (
    Abandon,
    Acknowledge,
    AskRestoreSource,
    Attach,
    Chosen,
    FetchHeader,
    FetchShard,
    Finish,
    Finished,
    Greatest,
    PutShard,
    Settled,
    Vote,
)
from phalanx_train.checkpoint.transfer import ShardClient, VaultService, fenced
from phalanx_train.checkpoint.vault import Vault, memory_room
from phalanx_train.engine.job_view import JobView
from phalanx_train.engine.reporter import Reporter
from phalanx_train.errors import PhalanxError, StaleEpochError
from phalanx_train.net.frames import Connection
from phalanx_train.net.peers import PeerServer, Pool
from phalanx_train.protocol.records import Job, Seal, Source, decode
from phalanx_train.shards.buffer import Buffer
from phalanx_train.store.types import Store, StoreError, StoreUnavailableError
from phalanx_train.util.aio import in_background

log = logging.getLogger(__name__)


class CheckpointService:
    """Serves the vault to peers, starts each epoch's checkpointer, and does a spare's work."""

    def __init__(
        self, view: JobView, reporter: Reporter, store: Store, vault: Vault, cold_writer: ColdWriter | None
    ) -> None:
        self._view = view
        self._reporter = reporter
        self._store = store
        self._vault = vault
        self._cold_writer = cold_writer
        self._epoch = 0
        self._current: EpochCheckpointer | None = None

    def serve(self, peers: PeerServer) -> None:
        """Answer the other agents' requests for shards, and for the sealer."""
        service = VaultService(self._vault, self._view.notifier)
        peers.route(PutShard, fenced(service.put))
        peers.route(FetchShard, fenced(service.fetch))
        peers.route(FetchHeader, fenced(service.fetch_header))
        peers.route(Attach, service.attach)
        peers.route(Acknowledge, fenced(self._acknowledge))
        peers.route(Abandon, fenced(self._acknowledge))
        peers.route(Vote, fenced(self._vote))
        peers.route(Finish, fenced(self._finish))
        peers.route(AskRestoreSource, fenced(self._tell_source))

    def enter(self, job: Job, on_settled: Callable[[float], None]) -> EpochCheckpointer:
        """Start an epoch in which this node has ranks. `on_settled` is `EpochCheckpointer`'s."""
        self._epoch = job.epoch
        self._current = EpochCheckpointer(
            self._view, self._reporter, self._store, self._vault, self._cold_writer, job, on_settled
        )
        self._view.notifier.notify()
        return self._current

    async def archive(self, job_goes_on: bool) -> None:
        """Put the newest seal in the cold tier, as this agent is about to exit. Raises `UnsavedError` if it cannot."""
        if self._cold_writer:
            seals = None
            with contextlib.suppress(StoreError, PhalanxError):
                if not self._view.outage:
                    seals = await self._seals()
            if seals != []:
                await self._cold_writer.finish(seals[-1] if seals else None, job_goes_on)

    async def _acknowledge(self, connection: Connection, request: Acknowledge | Abandon) -> None:
        if sealer := (await self._reached(request.checkpoint.epoch, lambda checkpoints: checkpoints.sealer)).sealer:
            await connection.send(Settled(await sealer.acknowledge(request)))

    async def _vote(self, connection: Connection, request: Vote) -> None:
        if sealer := (await self._reached(request.token, lambda checkpoints: checkpoints.sealer)).sealer:
            await connection.send(Greatest(await sealer.vote(request)))

    async def _finish(self, connection: Connection, request: Finish) -> None:
        checkpoints = await self._reached(request.token, lambda checkpoints: checkpoints.sealer)
        await connection.send(Finished(await checkpoints.finished(request)))

    async def _tell_source(self, connection: Connection, request: AskRestoreSource) -> None:
        checkpoints = await self._reached(request.token, lambda checkpoints: checkpoints.chosen is not None)
        await connection.send(Chosen(checkpoints.chosen or ""))

    async def _reached(self, token: int, condition: Callable[[EpochCheckpointer], object]) -> EpochCheckpointer:
        """Wait until this node is in the epoch and `condition` holds. The caller may be ahead of it."""
        notifier = self._view.notifier
        await notifier.until(
            lambda: self._vault.over >= token or (self._epoch == token and self._current and condition(self._current))
        )
        self._vault.check(token)
        assert self._current
        return self._current

    async def stand_by(self) -> None:
        """Do a spare's work, for ever.

        A keeper fetches the newest seal. Any other spare drops the shards that are older than every seal, and then
        prepares memory for a restore.
        """
        view = self._view
        while True:
            job = view.job
            if job.phase.active and view.me not in job.members:
                with contextlib.suppress(StoreUnavailableError):
                    if view.me in job.keepers:
                        await view.notifier.unless(lambda: self._vault.over >= job.epoch, self._catch_up(job))  # noqa: B023
                    elif (self._vault.nbytes or not self._vault.prefaulted) and (seals := await self._seals()):
                        self._vault.drop_before(seals[0].checkpoint)
                        await self._prefault(job, seals[-1].largest)
            await view.changed(job, job.spec.lease_ttl)

    async def _catch_up(self, job: Job) -> None:
        """Fetch what was restored or sealed before the members knew of this keeper."""
        me = self._view.me
        await self._view.notifier.until(lambda: self._vault.epoch >= job.epoch)
        if not (sealed := [seal.checkpoint for seal in await self._seals()]) or sealed[-1].epoch > job.epoch:
            return
        if sealed[-1].epoch == job.epoch:
            owners = tuple(Source(member, tuple(job.ranks(member))) for member in job.members)
            job = replace(job, restore=sealed[-1], sources=owners)
        with contextlib.closing(Pool(self._view.key)) as pool, contextlib.suppress(CheckpointError, StaleEpochError):
            client = ShardClient(self._vault, pool, network=self._view.replica_network)
            for rank in inherited_ranks(job, me):
                if not self._vault.find(rank, job.restore):
                    await obtain(self._vault, client, job, me, rank)

    async def _prefault(self, job: Job, size: int) -> None:
        """Touch the memory for a restore in advance: the kernel gives pages more slowly than the network fills them."""
        vault, count = self._vault, self._view.me.workers * min(job.spec.replicas, len(job.members))
        if size and not vault.nbytes and 2 * count * size < memory_room(0):
            while len(vault.prefaulted) < count and self._view.job is job:
                vault.prefaulted.append(await in_background(Buffer, size, True))
            log.debug("has the memory for %d shards at hand", len(vault.prefaulted))

    async def _seals(self) -> list[Seal]:
        """The job's seals, oldest first."""
        seals = await self._store.read(self._view.keys.seals)
        return [decode(entry.key, entry.value, Seal) for entry in seals.entries]
