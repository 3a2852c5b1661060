"""Where an epoch's workers get the shards that they restore from: the vaults, or the cold tier."""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple, Protocol, TypeVar

from phalanx_train.checkpoint.cold.store import ColdCheckpoint, ColdStore, DamagedError
from phalanx_train.checkpoint.fetch import CheckpointError, lenders_of, obtain
from phalanx_train.checkpoint.transfer import ShardClient
from phalanx_train.checkpoint.vault import Vault
from phalanx_train.errors import PhalanxError
from phalanx_train.protocol.records import Fault, Job, Peer
from phalanx_train.shards.buffer import Buffer
from phalanx_train.util.aio import in_background

log = logging.getLogger(__name__)

T = TypeVar("T")


class RestoreSource(Protocol):
    """Its calls raise `CheckpointError` when the epoch cannot go on."""

    step: int
    ranks: int  # that saved it
    has_headers: bool  # that are cheaper to get than their shards

    async def shard(self, rank: int) -> Buffer: ...

    async def header(self, rank: int) -> Buffer: ...


class FromVaults:
    has_headers = True

    def __init__(self, vault: Vault, shard_client: ShardClient, job: Job, me: Peer) -> None:
        self.step, self.ranks = job.restore.step, job.saved_ranks
        self._vault = vault
        self._shard_client = shard_client
        self._job = job
        self._me = me

    async def shard(self, rank: int) -> Buffer:
        return (await obtain(self._vault, self._shard_client, self._job, self._me, rank)).buffer

    async def header(self, rank: int) -> Buffer:
        """So that a resized job's node need not hold every shard, only to see which of them it wants."""
        job = self._job
        if slot := self._vault.find(rank, job.restore):
            return slot.buffer
        for peer in lenders_of(job, self._me, rank):
            with contextlib.suppress(OSError):
                if header := await self._shard_client.fetch_header(peer, job.epoch, rank, job.restore):
                    return header
        return await self.shard(rank)


class FromColdTier:
    has_headers = True

    def __init__(self, job: Job, volume: ColdCheckpoint) -> None:
        self.step, self.ranks = volume.manifest.step, len(volume.manifest.shards)
        self._volume = volume
        self._reader = ColdReader(job)

    async def shard(self, rank: int) -> Buffer:
        return await self._reader.read(self._volume.folder, lambda: self._volume.shard(rank))

    async def header(self, rank: int) -> Buffer:
        header = await self._reader.read(self._volume.folder, lambda: self._volume.header(rank))
        return await in_background(_holding, header)


def _holding(data: bytes) -> Buffer:
    buffer = Buffer(len(data))
    with open(buffer.fd, "wb", closefd=False) as file:  # a copy into its view would hold the GIL
        file.write(data)
    return buffer


class ColdReader(NamedTuple):
    job: Job

    async def choose(self, cold_store: ColdStore) -> str:
        """The folder to restore, or "" for the start. One member chooses for all."""
        warn = functools.partial(log.warning, "%s")
        if volume := await self.read("", lambda: cold_store.newest(warn, self.job.spoilt)):
            log.info("resuming from step %d, at %s", volume.manifest.step, volume)
            return volume.folder
        if self.job.progressed:
            raise CheckpointError(Fault.CUT_OFF, f"the checkpoint is lost from RAM, and {cold_store.place} has none")
        log.info("%s has no checkpoint, so the job runs from the start", cold_store.place)
        return ""

    def open(self, cold_store: ColdStore, folder: str) -> Awaitable[ColdCheckpoint]:
        return self.read("", lambda: ColdCheckpoint(cold_store.place, folder))

    async def read(self, folder: str, attempt: Callable[[], T]) -> T:
        """Wait out an outage. Damage to `folder` ends the epoch, so that the next restores an older one."""
        began, pause = time.monotonic(), 0.0
        while True:
            try:
                return await in_background(attempt)
            except PhalanxError as error:
                if folder and isinstance(error, DamagedError):
                    raise CheckpointError(Fault.RETRY, str(error), spoilt=folder) from None
                raise CheckpointError(Fault.ABORT, str(error)) from None
            except OSError as error:
                timeout = 0 if isinstance(error, PermissionError) else self.job.spec.join_timeout
                if time.monotonic() - began >= timeout:
                    raise CheckpointError(Fault.CUT_OFF, f"cannot read the cold tier: {error}") from None
                if not pause:
                    log.warning("cannot read the cold tier (%s); trying for up to %g s", error, timeout)
            await asyncio.sleep(pause := min(2 * pause + 0.1, 5.0))
