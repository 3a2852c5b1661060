"""Writes a node's shards to the cold tier: now and then in the background, and when the job stops for good."""

import asyncio
import contextlib
import errno
import logging
import time
from collections.abc import Callable, Collection, Sequence

from phalanx_train.checkpoint.cold.store import ColdStore
from phalanx_train.checkpoint.transfer import is_intact
from phalanx_train.checkpoint.vault import Slot, Vault
from phalanx_train.engine.job_view import JobView
from phalanx_train.engine.reporter import Reporter
from phalanx_train.errors import InfrastructureError
from phalanx_train.protocol.lifecycle import is_replaced
from phalanx_train.protocol.records import START, AgentRecord, Checkpoint, Phase, Seal, decode
from phalanx_train.store.types import Store, StoreError
from phalanx_train.util.aio import Tasks, in_background

log = logging.getLogger(__name__)

SHARDS_AT_ONCE = 4  # each is written from the vault's own memory, but a bucket's client copies the parts in flight
_ROUTINE_RETRIES = 3.0  # seconds. A later checkpoint makes up for a routine one
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 5.0
_UNFINISHED = "%s/%s lacks some shards: a node was lost or could not write, or the nodes do not share that folder"
_PEERS_TIMEOUT = 10.0  # seconds for writers that cannot be asked, beyond twice what this node's write took
_RECORDS_A_SECOND = 50  # that one agent reads at most
_MAX_ERROR = 500
_INCOMPLETE = "some of its shards are missing: a node was lost, or the nodes do not share that folder"


class UnsavedError(InfrastructureError):
    """The job's last checkpoint could not be put in the cold tier."""


def retry_pause(failures: int, elapsed: float, timeout: float) -> float | None:
    """The seconds until a failed write is tried again; None to give up. One slow failure does not use up the time."""
    if failures > 1 and elapsed >= timeout:
        return None
    return min(_FIRST_PAUSE * 2.0 ** min(failures - 1, 10), _LONGEST_PAUSE, max(timeout - elapsed, 0.0))


class ColdWriter:
    """Writes one node's shards. At most one routine write is under way at a time."""

    def __init__(
        self,
        view: JobView,
        reporter: Reporter,
        store: Store,
        tasks: Tasks,
        vault: Vault,
        cold: ColdStore,
        timeout: float,
    ) -> None:
        """The last write is tried again for `timeout` seconds."""
        self._view = view
        self._reporter = reporter
        self._store = store
        self._tasks = tasks
        self._vault = vault
        self.cold = cold
        self._timeout = timeout
        self._writing: asyncio.Task[None] | None = None
        self._finishing = False
        self._began_at = time.monotonic()
        self._last = START
        self._world_sizes: dict[int, int] = {}  # by epoch

    @property
    def busy(self) -> bool:
        """Whether a write is under way."""
        return self._finishing or (self._writing is not None and not self._writing.done())

    @property
    def is_due(self) -> bool:
        """Whether `--cold-every` has passed since the last routine write began."""
        return time.monotonic() - self._began_at >= (self._view.job.spec.cold_every or 0)

    def begin(self, checkpoint: Checkpoint, ranks: range) -> None:
        """Start a routine write, unless one is under way. It outlasts its epoch, since a seal stays valid."""
        slots = [slot for rank in ranks if (slot := self._vault.find(rank, checkpoint))]
        if checkpoint > self._last and checkpoint.epoch == self._view.job.epoch and not self.busy:
            self._note_sizes()
            previous, self._last, self._began_at = self._last, checkpoint, time.monotonic()
            _pin(slots, True)
            self._writing = self._tasks.spawn(self._routine(checkpoint, slots, previous))

    async def finish(self, seal: Seal | None, job_goes_on: bool) -> None:
        """Write what this node has of the newest seal, replicas included, since their owners may be dead.

        Raises `UnsavedError` unless the checkpoint is then whole, whoever wrote it. An agent that leaves a job that
        goes on writes what it has, and does not wait for the rest.

        Without a `seal` the store is gone. Nodes may then differ by one in what they know to be sealed, so all that is
        newer is written too.
        """
        began, held = time.monotonic(), self._vault.shards()
        self._note_sizes()
        if seal:
            self._world_sizes[seal.checkpoint.epoch] = seal.ranks
        if not (wanted := [seal.checkpoint] if seal else self._without_a_store(held)):
            return
        checkpoint, problem = wanted[0], ""
        _pin([slot for slots in held.values() for slot in slots], True)
        await self._end_routine(checkpoint)
        for each in wanted:
            if slots := held.get(each):
                # A newer one may never be whole, so nothing is deleted to make room for it.
                is_sealed = each == checkpoint
                error = await self._retry(each, slots, self._timeout if is_sealed else 0, makes_room=is_sealed)
                problem = problem or error

        def is_saved() -> bool:
            return any(self.cold.is_finished(self._folder(each)) for each in wanted)

        if not job_goes_on:
            writers = FinalWrite(self._view, self._reporter, self._store, time.monotonic() - began)
            problem = await writers.wait(is_saved, problem)
        if problem:
            raise UnsavedError(f"step {checkpoint.step} could not be saved to {self.cold.backend}: {problem}")

    def _without_a_store(self, held: Collection[Checkpoint]) -> list[Checkpoint]:
        """The checkpoints to write, of which any one will do. The first is known to be sealed."""
        known = self._vault.keep.sealed
        wanted = [each for each in held if each >= known and each.epoch in self._world_sizes]
        if self._view.job.phase is not Phase.SUCCEEDED:
            return wanted
        if not wanted:
            raise UnsavedError(f"the store is gone, so it is not known whether {self.cold.backend} has the last step")
        return wanted[-1:]

    async def _end_routine(self, checkpoint: Checkpoint) -> None:
        """Wait for a routine write of `checkpoint`, or cancel an older one's. Its shards in flight go on."""
        self._finishing = True
        if self._writing and self._last == checkpoint:
            await asyncio.wait([self._writing])
        elif self._writing:
            self._writing.cancel()

    async def _routine(self, checkpoint: Checkpoint, slots: list[Slot], previous: Checkpoint) -> None:
        if previous.epoch == checkpoint.epoch and any(slot.rank == 0 for slot in slots):  # one node does
            await self._discard_if_unfinished(previous)
        if problem := await self._retry(checkpoint, slots, min(_ROUTINE_RETRIES, self._timeout), makes_room=True):
            log.warning(
                "cannot write step %d to %s (%s); training goes on", checkpoint.step, self.cold.backend, problem
            )
        else:
            log.debug("has written its shards of step %d", checkpoint.step)
        _pin(slots, self._finishing)

    async def _discard_if_unfinished(self, checkpoint: Checkpoint) -> None:
        try:
            folder = self._folder(checkpoint)
            if not await in_background(self.cold.is_finished, folder):
                log.warning(_UNFINISHED, self.cold.backend, folder)
                await in_background(self.cold.discard, folder)
        except OSError as error:
            log.debug("cannot look at %s: %s", self.cold.backend, error)  # the write will say so

    async def _retry(self, checkpoint: Checkpoint, slots: Sequence[Slot], timeout: float, makes_room: bool) -> str:
        """Write, and try again for `timeout` seconds. Returns the last error; "" if it worked."""
        failures, first_failure, is_full = 0, 0.0, False
        while True:
            try:
                if is_full and makes_room:
                    await in_background(self.cold.prune, checkpoint.step, self._view.job.spoilt)
                await self._write(checkpoint, slots)
                return ""
            except OSError as error:
                failures, first_failure = failures + 1, first_failure or time.monotonic()
                is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
                if (pause := retry_pause(failures, time.monotonic() - first_failure, timeout)) is None:
                    return str(error) or repr(error)
                if failures == 2 and timeout > _ROUTINE_RETRIES:
                    what = f"step {checkpoint.step} to {self.cold.backend}"
                    log.warning("writing %s fails (%s); trying again for %g s", what, error, timeout)
            await asyncio.sleep(pause)

    async def _write(self, checkpoint: Checkpoint, slots: Sequence[Slot]) -> None:
        """Write the missing shards: this node's own, and then the replicas that their owners have not written."""
        cold, folder = self.cold, self._folder(checkpoint)
        job, me = self._view.job, self._view.me
        own = job.ranks(me) if me in job.members else range(0)
        turns = asyncio.Semaphore(SHARDS_AT_ONCE)

        async def put(slot: Slot, there: Callable[[], Collection[int]]) -> None:
            async with turns:
                if slot.rank not in await in_background(there) and slot.checksum and await is_intact(slot):
                    await in_background(cold.put, folder, slot.rank, slot.checksum, slot.buffer)

        before = await in_background(cold.shards_in, folder)
        for is_own, there in ((True, lambda: before), (False, lambda: cold.shards_in(folder))):
            puts = (put(slot, there) for slot in slots if (slot.rank in own) == is_own)
            # Each ends before an error is raised, so that the next try does not write a shard that is in flight.
            for error in filter(None, await asyncio.gather(*puts, return_exceptions=True)):
                raise error
        if await in_background(cold.finish, folder, checkpoint.step, self._world_sizes[checkpoint.epoch]):
            log.info("step %d is in the cold tier, at %s/%s", checkpoint.step, cold.backend, folder)
            await in_background(cold.prune, checkpoint.step, self._view.job.spoilt)

    def _note_sizes(self) -> None:
        job = self._view.job
        self._world_sizes |= {job.restore.epoch: job.saved_ranks, job.epoch: job.world_size}

    def _folder(self, checkpoint: Checkpoint) -> str:
        return self.cold.folder_of(checkpoint.epoch, checkpoint.step)


def _pin(slots: list[Slot], pinned: bool) -> None:
    for slot in slots:
        slot.pinned = pinned


class FinalWrite:
    """Waits for the other nodes' part of a job's last write, so that every agent ends with the same exit code.

    Each agent that may hold shards says in its record when it is done, and what went wrong.
    """

    def __init__(self, view: JobView, reporter: Reporter, store: Store, own_seconds: float) -> None:
        """`own_seconds` is how long this node's write took."""
        self._view = view
        self._reporter = reporter
        self._store = store
        self._timeout = _PEERS_TIMEOUT + 2 * own_seconds
        self._holders = set(view.job.holders)
        self._longest_pause = max(0.5, len(self._holders) / _RECORDS_A_SECOND)
        self._problem = ""

    async def wait(self, is_saved: Callable[[], bool], problem: str) -> str:
        """Returns why the checkpoint is not whole once no writer is left; "" if it is. `problem` is this node's."""
        self._problem = problem
        if await self._test(is_saved):
            return ""
        self._reporter.final_write_ended(problem[:_MAX_ERROR])
        heard_at, pause, are_done = time.monotonic(), 0.02, False
        while not are_done:
            await asyncio.sleep(pause := min(2 * pause, self._longest_pause))
            if pause == self._longest_pause:
                if (busy := await self._count_busy()) is not None:
                    heard_at = time.monotonic()
                are_done = busy == 0 or time.monotonic() - heard_at > self._timeout
            if await self._test(is_saved):
                return ""
            if not self._view.outage and is_replaced(self._view.job, self._view.me):
                return problem  # an outage had hidden that the job goes on, so no other node makes a last write
        if problem:  # its record goes when it leaves, and the others have yet to read it
            await asyncio.sleep(3 * self._longest_pause)
        return self._problem or _INCOMPLETE

    async def _test(self, is_saved: Callable[[], bool]) -> bool:
        try:
            return await in_background(is_saved)
        except OSError as error:
            self._problem = self._problem or str(error)
            return False

    async def _count_busy(self) -> int | None:
        """The other holders that are alive and still writing; None if the store cannot say."""
        view = self._view
        if self._holders <= {view.me}:
            return 0
        with contextlib.suppress(StoreError):
            if not view.outage:
                entries = (await self._store.read(view.keys.agents)).entries
                agents = [decode(entry.key, entry.value, AgentRecord) for entry in entries]
                others = [each for each in agents if each.peer in self._holders and each.peer != view.me]
                errors = (f"on {each.peer.node}, {each.write_error}" for each in others if each.write_error)
                self._problem = self._problem or next(errors, "")
                return sum(each.write_error is None for each in others)
        return None
