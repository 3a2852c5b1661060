"""Where an epoch's workers get the shards that they restore from: the vaults, or the cold tier."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Awaitable, Callable
from typing import NamedTuple, Protocol, TypeVar

from tenacity import AsyncRetrying, RetryCallState, retry_if_exception, stop_after_delay, wait_chain, wait_fixed

from phalanx_train.checkpoint.cold.store import ColdCheckpoint, ColdStore, DamagedError
from phalanx_train.checkpoint.fetch import CheckpointError, obtain, peers_to_ask
from phalanx_train.checkpoint.transfer import ShardClient
from phalanx_train.checkpoint.vault import Vault
from phalanx_train.errors import PhalanxError, StaleEpochError
from phalanx_train.protocol.records import Fault, Job, Peer
from phalanx_train.shards.buffer import Buffer
from phalanx_train.util.aio import Notifier, Tasks, in_background

log = logging.getLogger(__name__)

T = TypeVar("T")

_PAUSES = 0.1, 0.3, 0.7, 1.5, 3.1, 5.0  # seconds between tries at the cold tier. The last repeats
_MAX_HELD = 64  # fetches in the cache. Each takes descriptors


class RestoreSource(Protocol):
    """The checkpoint that an epoch restores. Its calls raise `CheckpointError` when the epoch cannot go on."""

    step: int
    ranks: int  # that saved it

    async def shard(self, rank: int) -> Buffer:
        """The shard that a rank saved."""

    async def header(self, rank: int) -> Buffer:
        """A buffer that begins with that shard's header, and may hold no more."""


class FromVaults:
    """A checkpoint in RAM, in this node's vault or in its peers'."""

    def __init__(self, vault: Vault, client: ShardClient, job: Job, me: Peer) -> None:
        self.step, self.ranks = job.restore.step, job.saved_ranks
        self._vault = vault
        self._client = client
        self._job = job
        self._me = me

    async def shard(self, rank: int) -> Buffer:
        """The vault's copy, which is fetched first if it has no good one."""
        return (await obtain(self._vault, self._client, self._job, self._me, rank)).buffer

    async def header(self, rank: int) -> Buffer:
        """The header alone if possible, so that a resized job's node fetches only the shards that it needs."""
        job = self._job
        if slot := self._vault.find(rank, job.restore):
            return slot.buffer
        for peer in peers_to_ask(job, self._me, rank):
            with contextlib.suppress(OSError):
                if header := await self._client.fetch_header(peer, job.epoch, rank, job.restore):
                    return header
        return await self.shard(rank)


class FromColdTier:
    """A checkpoint in the cold tier."""

    def __init__(self, job: Job, checkpoint: ColdCheckpoint) -> None:
        self.step, self.ranks = checkpoint.manifest.step, len(checkpoint.manifest.shards)
        self._checkpoint = checkpoint
        self._reader = ColdReader(job)

    async def shard(self, rank: int) -> Buffer:
        """Read a shard, and check its checksum."""
        return await self._reader.read(self._checkpoint.folder, lambda: self._checkpoint.shard(rank))

    async def header(self, rank: int) -> Buffer:
        """Read a shard's header alone."""
        header = await self._reader.read(self._checkpoint.folder, lambda: self._checkpoint.header(rank))
        return await in_background(_buffer_of, header)


def _buffer_of(data: bytes) -> Buffer:
    buffer = Buffer(len(data))
    with open(buffer.fd, "wb", closefd=False) as file:  # a copy into its view would hold the GIL
        file.write(data)
    return buffer


def _may_pass(error: BaseException) -> bool:
    return isinstance(error, OSError) and not isinstance(error, PermissionError)


class ColdReader(NamedTuple):
    """Reads the cold tier for a restore, and turns its failures into a `CheckpointError`."""

    job: Job

    async def choose(self, cold: ColdStore) -> str:
        """The folder to restore, or "" for the start. One member chooses for all."""
        warn = functools.partial(log.warning, "%s")
        if checkpoint := await self.read("", lambda: cold.newest(warn, self.job.spoilt)):
            log.info("resuming from step %d, at %s", checkpoint.manifest.step, checkpoint)
            return checkpoint.folder
        if self.job.progressed:
            raise CheckpointError(Fault.CUT_OFF, f"the checkpoint is lost from RAM, and {cold.backend} has none")
        log.info("%s has no checkpoint, so the job runs from the start", cold.backend)
        return ""

    def open(self, cold: ColdStore, folder: str) -> Awaitable[ColdCheckpoint]:
        """Open the checkpoint in `folder`."""
        return self.read("", lambda: ColdCheckpoint(cold.backend, folder))

    async def read(self, folder: str, attempt: Callable[[], T]) -> T:
        """Call `attempt` in a thread, and retry through an outage for up to the join timeout.

        Damage to `folder` ends the epoch, so that the next one restores an older checkpoint.
        """
        timeout = self.job.spec.join_timeout

        def warn_once(state: RetryCallState) -> None:
            if state.attempt_number == 1 and state.outcome:
                log.warning("cannot read the cold tier (%s); trying for up to %g s", state.outcome.exception(), timeout)

        retrying = AsyncRetrying(
            retry=retry_if_exception(_may_pass),
            wait=wait_chain(*map(wait_fixed, _PAUSES)),
            stop=stop_after_delay(timeout),
            before_sleep=warn_once,
            reraise=True,
        )
        try:
            # As a loop, so that tenacity never holds the result: its state is a cycle, which would keep a shard alive.
            async for each_try in retrying:
                with each_try:
                    result = await in_background(attempt)
        except PhalanxError as error:
            if folder and isinstance(error, DamagedError):
                raise CheckpointError(Fault.RETRY, str(error), spoilt=folder) from None
            raise CheckpointError(Fault.ABORT, str(error)) from None
        except OSError as error:
            raise CheckpointError(Fault.CUT_OFF, f"cannot read the cold tier: {error}") from None
        return result


class RestoreCache:
    """Gives an epoch's workers the shards of its `RestoreSource`, and fetches each once for all of them."""

    def __init__(self, source: RestoreSource, tasks: Tasks, notifier: Notifier, is_over: Callable[[], bool]) -> None:
        self.source = source
        self._tasks = tasks
        self._notifier = notifier
        self._is_over = is_over
        self._fetches: dict[tuple[int, bool], asyncio.Task[Buffer]] = {}

    async def get(self, rank: int, header_only: bool = False) -> Buffer:
        """A rank's shard, or its header. A fetch that fails ends the epoch, so this raises `StaleEpochError`."""
        key = rank, header_only
        if (fetch := self._fetches.get(key)) is None and not self._is_over():
            if len(self._fetches) >= _MAX_HELD:
                del self._fetches[next(iter(self._fetches))]
            fetch = self._tasks.spawn(self.source.header(rank) if header_only else self.source.shard(rank))
            fetch.add_done_callback(lambda _: self._notifier.notify())
            self._fetches[key] = fetch
        await self._notifier.until(lambda: self._is_over() or _has_result(fetch))
        if fetch is None or self._is_over():
            raise StaleEpochError("the RRP epoch ended before its checkpoint was restored")
        return fetch.result()

    def forget(self) -> None:
        """Drop the cached buffers."""
        self._fetches.clear()


def _has_result(task: asyncio.Task[Buffer] | None) -> bool:
    return task is not None and task.done() and not task.cancelled() and task.exception() is None
