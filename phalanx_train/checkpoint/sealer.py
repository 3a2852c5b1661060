"""The sealer, which runs on an epoch's first member: it gathers acknowledgements, and seals complete snapshots.

This is its I/O and its waits. The decisions are in `protocol/sealing.py`.
"""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable

from phalanx_train.checkpoint.messages import Abandon, Acknowledge, Vote
from phalanx_train.checkpoint.vault import Vault
from phalanx_train.engine.job_view import JobView
from phalanx_train.protocol import sealing
from phalanx_train.protocol.records import Checkpoint, Job
from phalanx_train.protocol.sealing import Action, Retention, SealerState
from phalanx_train.store.mirror import RETRY_INTERVAL
from phalanx_train.store.types import Span, Store, StoreFullError, StoreUnavailableError
from phalanx_train.util.aio import Tasks

log = logging.getLogger(__name__)

_OVERDUE = 60.0  # seconds after which a missing shard is reported


class Sealer:
    """Answers the members' requests in one epoch. A call that waits raises `StaleEpochError` if the epoch ends."""

    def __init__(
        self, view: JobView, store: Store, vault: Vault, job: Job, tasks: Tasks, cold_is_due: Callable[[], bool]
    ) -> None:
        self._view = view
        self._store = store
        self._notifier = view.notifier
        self._vault = vault
        self._job = job
        self._tasks = tasks
        self._cold_is_due = cold_is_due
        self._state = sealing.initial(job)
        self._votes: defaultdict[int, dict[int, tuple[float, ...]]] = defaultdict(dict)  # by round and member

    def halt_after(self, step: int) -> None:
        """A planned move halts the workers after `step`, so that step's snapshot must not be skipped."""
        self._update(sealing.halt_after(self._state, step))

    def has_settled(self, step: int) -> bool:
        """Whether all that can be sealed up to `step` has been."""
        return sealing.has_settled(self._state, step)

    async def vote(self, request: Vote) -> tuple[float, ...]:
        """The greatest value of the round, once every member has voted."""
        votes, members = self._votes[request.round], len(self._job.members)
        votes[request.member] = request.value
        self._votes.pop(request.round - 2, None)  # every member has had its answer
        if len(votes) == members:
            self._notifier.notify()
        await self._until(lambda: len(votes) == members)
        return max(votes.values())

    async def acknowledge(self, request: Acknowledge | Abandon) -> Retention:
        """Return once the snapshot is settled: sealed, abandoned, or skipped because the store is down."""
        before, checkpoint = self._state, request.checkpoint
        if isinstance(request, Abandon):
            self._update(sealing.abandon(before, checkpoint))
        else:
            self._update(sealing.acknowledge(before, checkpoint, request.checksums, request.largest, request.archiving))
        if checkpoint in self._state.snapshots and checkpoint not in before.snapshots:
            self._tasks.spawn(self._settle(checkpoint))
        await self._until(lambda: sealing.is_settled(self._state, checkpoint))
        return self._state.keep

    async def seal_last(self, checkpoint: Checkpoint, checksums: dict[int, str]) -> None:
        """Seal the step at which every worker has succeeded, and return once that is in the store."""
        await self._until(lambda: not self._state.pending)
        self._update(sealing.submit_last(self._state, checkpoint, checksums))
        if self._state.pending:
            self._tasks.spawn(self._seal(checkpoint))
        await self._until(lambda: self._state.sealed >= checkpoint)

    def _update(self, state: SealerState) -> None:
        self._state = state
        self._notifier.notify()

    async def _until(self, condition: Callable[[], bool]) -> None:
        await self._notifier.until(lambda: condition() or self._vault.over >= self._job.epoch)
        self._vault.check(self._job.epoch)

    async def _settle(self, checkpoint: Checkpoint) -> None:
        """Take one snapshot from its first acknowledgement to its answer."""

        def action() -> Action | None:
            return sealing.next_action(self._state, checkpoint, bool(self._view.outage))

        if not await self._notifier.until(lambda: not sealing.awaits_shards(self._state, checkpoint), _OVERDUE):
            late = min(set(range(self._job.world_size)) - self._state.snapshots[checkpoint].checksums.keys())
            log.warning("step %d still lacks rank %d's shard; does every rank call commit()?", checkpoint.step, late)
        while await self._notifier.until(action) and action() is Action.SEAL:
            self._update(sealing.submit(self._state, checkpoint))
            self._tasks.spawn(self._seal(checkpoint))
        self._update(sealing.settle(self._state, checkpoint, self._cold_is_due()))

    async def _seal(self, checkpoint: Checkpoint) -> None:
        """Send the pending seal until it is known to be in the store. If the epoch ends first, this is cancelled."""
        view, has_failed = self._view, False
        while True:
            seen = view.seen
            try:
                if txn := sealing.transaction(self._state, view.keys, seen):
                    if await self._store.transact(txn):
                        break
                    if (await self._store.read(Span(view.keys.seal(checkpoint)))).entries:
                        break  # an earlier attempt landed
                await view.changed(seen.record, 1.0)
            except StoreUnavailableError as error:
                if isinstance(error, StoreFullError) and not has_failed:
                    log.warning("%s; workers go on, and seals pause until it is compacted", error)
                has_failed = True
                self._update(sealing.unanswered(self._state))
                await asyncio.sleep(RETRY_INTERVAL)
        self._update(sealing.landed(self._state))
