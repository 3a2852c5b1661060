"""Gathers one epoch's acknowledgements, on its first member, and seals each complete checkpoint."""

import asyncio
import logging
import math
from collections import defaultdict
from collections.abc import Callable

from phalanx_train.checkpoint.messages import Abandon, Acknowledge, Vote
from phalanx_train.checkpoint.vault import Retention, Vault
from phalanx_train.engine.membership import Membership
from phalanx_train.protocol import agent as actions
from phalanx_train.protocol.records import Checkpoint, Job
from phalanx_train.store.mirror import RETRY_INTERVAL
from phalanx_train.store.types import Span, StoreFullError, StoreUnavailableError
from phalanx_train.util.aio import Tasks

log = logging.getLogger(__name__)

_OVERDUE = 60.0  # seconds


class Sealer:
    """At most one seal is in doubt at a time, so a vault never has to keep more than two checkpoints."""

    def __init__(
        self, membership: Membership, vault: Vault, job: Job, tasks: Tasks, cold_is_due: Callable[[], bool]
    ) -> None:
        self.epoch = job.epoch
        self.last_step = math.inf  # after which a planned move halts the workers
        self._membership = membership
        self._vault = vault
        self._tasks = tasks
        self._world_size = job.world_size
        self._rounds: defaultdict[Checkpoint, dict[int, str]] = defaultdict(dict)
        self._keep = Retention(Checkpoint(job.epoch, 0), job.restore)
        self._sealed = job.restore
        self._doubtful: Checkpoint | None = None
        self._unanswered = False
        self._largest = 0
        self._abandoned = Checkpoint(job.epoch, 0)  # no snapshot up to this one is waited for
        self._members = len(job.members)
        self._votes: defaultdict[int, dict[int, int]] = defaultdict(dict)  # by round, and then by member
        self._cold_is_due = cold_is_due
        self._archiving = False  # some node has said so, of the snapshot that is being settled

    def has_settled(self, step: int) -> bool:
        """Whether all that can be sealed up to `step` has been."""
        return self._keep.as_of.step >= step and not self._doubtful

    async def vote(self, request: Vote) -> int:
        """The greatest value of the round, once it is complete."""
        votes = self._votes[request.round]
        votes[request.member] = request.value
        self._votes.pop(request.round - 2, None)  # every member has had its answer
        if len(votes) == self._members:
            self._membership.notifier.ring()
        await self._membership.notifier.until(lambda: len(votes) == self._members or self._vault.over >= self.epoch)
        self._vault.check(self.epoch)
        return max(votes.values())

    async def acknowledge(self, request: Acknowledge | Abandon) -> Retention:
        """Return once the snapshot is settled: sealed, abandoned, or passed over because the store is away."""
        checkpoint = request.checkpoint
        if checkpoint > self._keep.as_of:
            if checkpoint not in self._rounds:
                self._tasks.spawn(self._settle(checkpoint, self._rounds[checkpoint]))
            if isinstance(request, Abandon):
                self._abandoned = max(self._abandoned, checkpoint)
            else:
                self._largest = max(self._largest, request.largest)
                self._archiving |= request.archiving
                self._rounds[checkpoint] |= {r: c for r, c in request.checksums.items() if r < self._world_size}
            self._membership.notifier.ring()
        await self._membership.notifier.until(lambda: self._keep.as_of >= checkpoint or self._vault.over >= self.epoch)
        self._vault.check(self.epoch)
        return self._keep

    async def seal_last(self, checkpoint: Checkpoint, checksums: dict[int, str]) -> None:
        """Seal the step at which every worker has succeeded, even if it was passed over or abandoned before."""
        notifier = self._membership.notifier
        await notifier.until(lambda: not self._doubtful or self._vault.over >= self.epoch)
        self._vault.check(self.epoch)
        if self._sealed < checkpoint:
            self._doubtful, self._keep = checkpoint, Retention(checkpoint, self._sealed, checkpoint)
            self._tasks.spawn(self._seal(checkpoint, checksums))
        await notifier.until(lambda: self._sealed >= checkpoint or self._vault.over >= self.epoch)
        self._vault.check(self.epoch)

    async def _settle(self, checkpoint: Checkpoint, checksums: dict[int, str]) -> None:
        notifier = self._membership.notifier

        def is_complete() -> bool:
            return len(checksums) == self._world_size

        def is_decided() -> bool:
            return is_complete() or checkpoint <= max(self._abandoned, self._keep.as_of)

        if not await notifier.until(is_decided, _OVERDUE):
            late = min(set(range(self._world_size)) - checksums.keys())
            log.warning("step %d still lacks rank %d's shard; does every rank call commit()?", checkpoint.step, late)
            await notifier.until(is_decided)
        if checkpoint.step >= self.last_step:  # no later snapshot would make up for it
            await notifier.until(lambda: not self._doubtful)
        # Vaults may already have reused the slots of a snapshot that a later one has overtaken.
        if self._doubtful is None and is_complete() and checkpoint > self._keep.as_of:
            self._doubtful, self._unanswered = checkpoint, False
            self._tasks.spawn(self._seal(checkpoint, checksums))
            # Rule 8: while the store is away, training goes on and seals pause.
            await notifier.until(lambda: not self._doubtful or self._unanswered or self._membership.agent_lease.outage)
        del self._rounds[checkpoint]
        cold = self._sealed == checkpoint and not self._archiving and self._cold_is_due()
        self._keep = Retention(max(checkpoint, self._keep.as_of), self._sealed, self._doubtful, cold)
        self._archiving = False
        notifier.ring()

    async def _seal(self, checkpoint: Checkpoint, checksums: dict[int, str]) -> None:
        """Try until the seal is known to be in the store. If the epoch ends first, this is cancelled."""
        membership = self._membership
        while True:
            watcher = membership.watcher
            try:
                if txn := actions.seal(membership.keys, watcher, checkpoint, checksums, self._sealed, self._largest):
                    if await membership.store.transact(txn):
                        break
                    if (await membership.store.read(Span(membership.keys.seal(checkpoint)))).entries:
                        break  # an earlier attempt landed
                await membership.notifier.until(lambda: membership.watcher is not watcher, 1.0)  # noqa: B023
            except StoreUnavailableError as error:
                if isinstance(error, StoreFullError) and not self._unanswered:
                    log.warning("%s; workers go on, and seals pause until it is compacted", error)
                self._unanswered = True
                membership.notifier.ring()
                await asyncio.sleep(RETRY_INTERVAL)
        self._sealed, self._doubtful = checkpoint, None
        membership.notifier.ring()
