"""A member's part in one epoch's checkpoints: the restore, and each snapshot from its worker to its seal."""

import asyncio
import functools
import itertools
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from phalanx_train.checkpoint.cold.writer import ColdWriter
from phalanx_train.checkpoint.fetch import RETRY_INTERVAL, CheckpointError, get_shards, holders_of, replicated_ranks
from phalanx_train.checkpoint.messages import Abandon, Acknowledge, Finish, Vote
from phalanx_train.checkpoint.restore_source import ColdReader, FromColdTier, FromVaults, RestoreCache, RestoreSource
from phalanx_train.checkpoint.sealer import Sealer
from phalanx_train.checkpoint.transfer import ShardClient, transfer_timeout, verified
from phalanx_train.checkpoint.vault import SLOTS_PER_RANK, Slot, Vault, memory_room
from phalanx_train.engine.job_view import JobView
from phalanx_train.engine.reporter import Reporter
from phalanx_train.errors import StaleEpochError, StateError
from phalanx_train.net.peers import Pool
from phalanx_train.net.streams import Pacer
from phalanx_train.protocol.records import START, Checkpoint, Fault, Job, Peer
from phalanx_train.protocol.sealing import Retention, why_unsaveable
from phalanx_train.store.types import Store, StoreLostError
from phalanx_train.util.aio import Tasks

log = logging.getLogger(__name__)

T = TypeVar("T")

_WAIT_RATIO = 10  # after a wait in vain for another rank, none is made for this many times as long


class EpochCheckpointer:
    """Restores, replicates and acknowledges a node's shards, for one epoch in which it has ranks."""

    def __init__(
        self,
        view: JobView,
        reporter: Reporter,
        store: Store,
        vault: Vault,
        cold_writer: ColdWriter | None,
        job: Job,
        on_settled: Callable[[float], None],
    ) -> None:
        """`on_settled` is told the CPU seconds that this agent spent on a snapshot."""
        self._view = view
        self._reporter = reporter
        self._vault = vault
        self._cold_writer = cold_writer
        self._job = job
        self._on_settled = on_settled
        self._index = job.members.index(view.me)
        self._ranks = job.ranks(view.me)
        self._tasks = Tasks(self._failed)
        self._pool = Pool(view.key)
        self._client = ShardClient(vault, self._pool, self._reporter.check_link, view.replica_network)
        self._pacer = Pacer(view.notifier, lambda: self._awaited or self._ending)
        self._stored: dict[Checkpoint, dict[int, str]] = {}
        self._last_step: dict[int, int] = {}  # of each rank's latest snapshot
        self._began = 0, 0.0  # the latest snapshot's step, and this process's CPU time when a worker came to it
        self._paced = START  # the latest snapshot that a worker has written
        self._largest_shard = 0
        self._final: dict[int, Slot] = {}  # by rank: written, and to be sealed only if the workers succeed
        self._reserved: set[int] = set()  # the ranks that are writing a snapshot
        self._copying: set[Slot] = set()
        self._finished: dict[int, Finish] = {}  # by member
        self._rounds = itertools.count()
        self._no_waiting = START, 0.0  # for as long as this is the newest seal, and until this time
        self._restore_cache: RestoreCache | None = None
        self._closed = self._awaited = self._ending = False
        self.has_shards = self._has_source = job.restore == START and not cold_writer
        self.chosen: str | None = None  # the cold checkpoint that the epoch restores; "" for none
        self.sealer = None
        if self._index == 0:
            self.sealer = Sealer(view, store, vault, job, self._tasks, lambda: bool(cold_writer and cold_writer.is_due))
        if not self.has_shards:
            self._tasks.spawn(self._restore())

    async def restore_cache(self) -> RestoreCache | None:
        """The shards of the checkpoint to restore, once that is chosen; None at the start."""
        await self._view.notifier.until(lambda: self._has_source or self._is_over())
        self._vault.check(self._job.epoch)
        return self._restore_cache

    def check_room(self, size: int) -> None:
        """Raise `StateError` if shards of this size would run the node out of memory."""
        if size > self._largest_shard:
            shards = len(self._ranks) + len(replicated_ranks(self._job, self._view.me))
            if (need := SLOTS_PER_RANK * shards * size) > (room := memory_room(self._vault.resident)):
                raise StateError(
                    f"the state does not fit this node's memory: {SLOTS_PER_RANK} checkpoints of {shards} shards of "
                    f"{size >> 20} MiB take {need >> 20} MiB, and there is room for {max(room, 0) >> 20} MiB"
                )
            self._largest_shard = size

    async def drain(self, steps: Sequence[int]) -> str:
        """The node's workers have succeeded, at these steps. Returns why the cold tier cannot have the last step.

        The last member to call this waits until that step is sealed, so the job does not succeed without it.
        """
        if not self._cold_writer:
            return ""
        view, job = self._view, self._job
        last = {rank: Checkpoint(job.epoch, step) for rank, step in zip(self._ranks, steps, strict=True)}
        self.hurry()
        await view.notifier.until(lambda: not self._reserved, job.spec.lease_ttl)  # a worker's last message may lag
        for slot in self._final.values():
            if slot.checkpoint == last[slot.rank]:
                self._copying.add(slot)
                self._tasks.spawn(self._copy(slot))
        await view.notifier.until(lambda: not self._copying)
        slots = (self._vault.find(rank, checkpoint) for rank, checkpoint in last.items())
        checksums = {slot.rank: slot.checksum for slot in slots if slot and slot.checksum}
        request = Finish(job.epoch, self._index, dict(zip(self._ranks, steps, strict=True)), checksums)

        def is_store_lost() -> bool:
            return bool(view.outage) and view.silence > job.spec.join_timeout

        asking = self._ask_sealer(lambda sealer: self._client.finish(sealer, request))
        if (problem := await view.notifier.unless(is_store_lost, asking)) is None:
            raise StoreLostError(f"the store did not answer for {job.spec.join_timeout:g} s: {view.outage}")
        return problem

    async def finished(self, report: Finish) -> str:
        """On the first member: take a member's report. Returns, for the last, why the last step cannot be sealed."""
        self._finished[report.member] = report
        reports = self._finished.values()
        if len(reports) < len(self._job.members):
            return ""
        steps = {rank: step for each in reports for rank, step in each.steps.items()}
        checksums = {rank: checksum for each in reports for rank, checksum in each.checksums.items()}
        if problem := why_unsaveable(steps, checksums):
            return problem
        if self.sealer and (step := max(report.steps.values())):
            await self.sealer.seal_last(Checkpoint(self._job.epoch, step), checksums)
        return ""

    def hurry(self) -> None:
        """Stop pacing replication, since the epoch is to end at the next seal."""
        self._ending = True
        self._view.notifier.notify()

    async def reserve(self, rank: int, step: int, size: int) -> Slot | None:
        """A slot for a snapshot, once the rank's last one is settled. None if the job is stopping."""
        if superseded := self._final.pop(rank, None):
            self._vault.discard(superseded)
        else:
            last = self._last_step.get(rank, 0)
            await self._settle_or_abandon(last, lambda: self._hurry_to(last))
            # A snapshot that was abandoned may still be on its way to a peer.
            await self._view.notifier.until(
                lambda: all(slot.rank != rank for slot in self._copying) or self._closed or self._is_over()
            )
        self._vault.check(self._job.epoch)
        if self._closed:
            return None
        self.check_room(size)
        if step > self._began[0]:
            self._began = step, time.process_time()
        self._last_step[rank] = step
        self._reserved.add(rank)
        return self._vault.reserve(self._job.epoch, rank, Checkpoint(self._job.epoch, step), size)

    async def greatest(self, *value: float) -> tuple[float, ...]:
        """The greatest of the tuples with which all members make this call."""
        request = Vote(self._job.epoch, next(self._rounds), self._index, value)
        return await self._ask_sealer(
            lambda sealer: self.sealer.vote(request) if self.sealer else self._client.vote(sealer, request)
        )

    async def snapshot_settled(self, step: int, reached: Callable[[], int]) -> None:
        """Return once each of the node's ranks has taken a snapshot of `step` or later, and that is settled."""
        notifier, ranks = self._view.notifier, self._ranks
        await notifier.until(lambda: all(self._last_step.get(rank, 0) >= step for rank in ranks))
        taken = max(self._last_step.values())
        # Until a worker moves on, this may be the run's last snapshot, which is worth any wait.
        while not await notifier.until(lambda: self._is_settled(taken), self._job.spec.lease_ttl):
            if reached() > taken:
                await self._settle_or_abandon(taken, lambda: self._is_settled(taken))

    def written(self, slot: Slot, final: bool = False) -> None:
        """Take a slot that its worker has filled. One whose worker dies first is never sealed."""
        self._reserved.discard(slot.rank)
        if final or self._closed or not self._reserved:
            self._view.notifier.notify()
        if self._closed:
            return
        if final:
            self._final[slot.rank] = slot
            return
        self._copying.add(slot)
        if slot.checkpoint > self._paced:
            self._paced, self._awaited = slot.checkpoint, False
            self._pacer.begin(slot.buffer.size * len(self._ranks) * (self._job.spec.replicas - 1))
        self._tasks.spawn(self._store(slot))

    def dropped(self, slot: Slot) -> None:
        """Give up a slot that its worker could not fill. No rank is kept waiting for that snapshot."""
        self._reserved.discard(slot.rank)
        self._vault.discard(slot)
        self._view.notifier.notify()
        if not self._closed:
            self._tasks.spawn(self._abandon(slot.checkpoint))

    async def close(self) -> None:
        """Stop the epoch's tasks, and close its connections."""
        self._closed = True
        self._view.notifier.notify()
        await self._tasks.close()
        self._pool.close()
        if self._restore_cache:
            self._restore_cache.forget()

    def _hurry_to(self, step: int) -> bool:
        """Whether the snapshot of `step` needs no more waiting for. If it does, it is no longer paced."""
        settled = self._is_settled(step)
        if not settled and not self._awaited:
            self._awaited = True
            self._view.notifier.notify()
        return settled

    def _is_settled(self, step: int) -> bool:
        return self._vault.keep.as_of.step >= step or self._closed or self._is_over()

    async def _settle_or_abandon(self, step: int, is_settled: Callable[[], bool]) -> None:
        """Wait for a snapshot to be settled, and abandon it if that takes too long.

        A rank that has finished, or idles, never takes the snapshot, and training must not wait for it for ever.
        """
        notifier, job = self._view.notifier, self._job
        timeout = transfer_timeout(self._largest_shard * len(self._ranks), 2 * job.spec.lease_ttl)
        waits = self._no_waiting[0] != self._vault.keep.sealed or time.monotonic() >= self._no_waiting[1]
        if await notifier.until(is_settled, timeout if waits else 0):
            return
        await notifier.until(lambda: is_settled() or not self._copying)
        request = Abandon(Checkpoint(job.epoch, step))
        asking = functools.partial(self._ask_sealer, lambda _: self._acknowledge(request))
        if not is_settled() and (answer := await notifier.unless(is_settled, asking())):
            self._vault.settle(answer)
        keep = self._vault.keep  # the answer to this node's acknowledgement may have come first
        self._stored = {checkpoint: stored for checkpoint, stored in self._stored.items() if checkpoint > keep.as_of}
        notifier.notify()
        if waits and keep.as_of >= request.checkpoint > keep.sealed and not keep.doubtful:
            self._no_waiting = keep.sealed, time.monotonic() + _WAIT_RATIO * timeout
            late = [f"rank {rank}'s" for rank in self._ranks if self._last_step.get(rank, 0) < step]
            log.warning(
                "step %d still lacks %s shard, so it is not saved and training goes on; does every rank call commit()?",
                *(step, late[0] if late else "another node's"),
            )

    async def _abandon(self, checkpoint: Checkpoint) -> None:
        sealer = self._job.members[0]
        self._vault.settle(await self._retry(sealer, lambda: self._acknowledge(Abandon(checkpoint))))
        self._stored.pop(checkpoint, None)
        self._view.notifier.notify()

    async def _acknowledge(self, request: Acknowledge | Abandon) -> Retention:
        if self.sealer:
            return await self.sealer.acknowledge(request)
        return await self._client.acknowledge(self._job.members[0], request)

    def _is_over(self) -> bool:
        return self._vault.over >= self._job.epoch

    def _failed(self, error: BaseException) -> None:
        if isinstance(error, StaleEpochError):
            self._vault.fence(self._job.epoch)
            self._view.notifier.notify()
        elif isinstance(error, CheckpointError):
            self._reporter.propose(error.fault, str(error), error.spoilt)
        else:
            self._reporter.fail(error)

    async def _restore(self) -> None:
        notifier, source = self._view.notifier, await self._find_source()
        self._restore_cache = (
            RestoreCache(source, self._tasks, notifier, lambda: self._closed or self._is_over()) if source else None
        )
        self._has_source = True
        notifier.notify()
        if self._restore_cache and self._job.restore != START:
            await get_shards(self._vault, notifier, self._job, self._view.me, self._restore_cache.get)
        self.has_shards = True
        notifier.notify()

    async def _find_source(self) -> RestoreSource | None:
        job, first = self._job, self._job.members[0]
        if job.restore != START or not self._cold_writer:
            return FromVaults(self._vault, self._client, job, self._view.me)
        reader, cold = ColdReader(job), self._cold_writer.cold
        if self._index == 0:
            await self._view.notifier.until(lambda: cold.launch)
            self.chosen = await reader.choose(cold)
            self._view.notifier.notify()
        else:
            self.chosen = await self._retry(first, lambda: self._client.ask_restore_source(first, job.epoch))
        return FromColdTier(job, await reader.open(cold, self.chosen)) if self.chosen else None

    async def _copy(self, slot: Slot) -> str:
        """Checksum a shard and replicate it. Returns the checksum, once its holders have it."""
        await slot.buffer.trim()
        checksum = await slot.buffer.checksum()
        self._vault.fill(self._job.epoch, slot, checksum)
        await self._replicate(slot)
        self._copying.discard(slot)
        self._view.notifier.notify()
        return checksum

    async def _store(self, slot: Slot) -> None:
        checksum = await self._copy(slot)
        stored = self._stored.setdefault(slot.checkpoint, {})
        stored[slot.rank] = checksum
        if len(stored) == len(self._ranks):
            cold_writer, sealer = self._cold_writer, self._job.members[0]
            request = Acknowledge(
                slot.checkpoint,
                self._stored.pop(slot.checkpoint),
                self._largest_shard,
                bool(cold_writer and cold_writer.busy),
            )
            keep = await self._retry(sealer, lambda: self._acknowledge(request))
            self._vault.settle(keep)
            if cold_writer and keep.cold:
                cold_writer.begin(keep.sealed, self._ranks)
            self._on_settled(time.process_time() - self._began[1])
            self._view.notifier.notify()

    async def _replicate(self, slot: Slot) -> None:
        """Copy a shard to its holders. Keepers come and go within an epoch, so they are looked up afresh."""

        def holders() -> list[Peer]:
            job = self._view.job
            return holders_of(job if job.epoch == self._job.epoch else self._job, self._index)

        async def put(peer: Peer) -> None:
            try:
                await self._client.put(peer, slot, self._pacer.pace)
            except OSError:
                if not await verified(self._vault, slot.rank, slot.checkpoint):
                    raise CheckpointError(
                        Fault.RETRY, f"the only copy of rank {slot.rank}'s snapshot is corrupt"
                    ) from None
                raise

        async def copy_to(peer: Peer) -> None:
            copying = self._retry(peer, lambda: put(peer))
            await self._view.notifier.unless(lambda: peer not in holders(), copying)

        for peer in holders():
            await copy_to(peer)

    async def _ask_sealer(self, ask: Callable[[Peer], Awaitable[T]]) -> T:
        """Make a request of the sealer. If it fails the epoch ends, so this raises `StaleEpochError`."""
        sealer, answers = self._job.members[0], []

        async def run() -> None:
            answers.append(await self._retry(sealer, lambda: ask(sealer)))
            self._view.notifier.notify()

        if not self._closed:
            self._tasks.spawn(run())
        await self._view.notifier.until(lambda: answers or self._is_over())
        self._vault.check(self._job.epoch)
        return answers[0]

    async def _retry(self, peer: Peer, attempt: Callable[[], Awaitable[T]]) -> T:
        """Try until it works, or the epoch ends, as it does for a dead peer.

        A link that stays broken ends the epoch too, if the job can do without one of its ends; otherwise it ends the
        job. This does not use tenacity, whose state is a cycle that would keep a cancelled transfer's shard in memory.
        """
        started, warned, spec = time.monotonic(), False, self._job.spec
        while True:
            try:
                return await attempt()
            except OSError as error:
                waited = time.monotonic() - started
                problem = f"cannot reach {peer.node} at {peer.host}, port {peer.port} ({error!r})"
                if waited > spec.join_timeout:
                    raise CheckpointError(Fault.CUT_OFF, f"for {waited:.0f} s, {problem}") from None
                if waited > 2 * spec.lease_ttl and not warned:
                    warned = True
                    log.warning("%s; no checkpoint can be sealed until it answers", problem)
                await asyncio.sleep(min(RETRY_INTERVAL + waited / 10, 1.0))
