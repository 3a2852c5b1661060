"""How a node's shards are written: several at once, again after an error, and the last ones without waiting."""

import asyncio
import errno
import threading
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from phalanx_train.checkpoint.cold.backend import Folder
from phalanx_train.checkpoint.cold.launch import Request, step_of
from phalanx_train.checkpoint.cold.store import ColdStore
from phalanx_train.checkpoint.cold.takeover import take
from phalanx_train.checkpoint.cold.writer import SHARDS_AT_ONCE, ColdWriter, UnsavedError, retry_pause
from phalanx_train.checkpoint.vault import Vault
from phalanx_train.protocol.records import Checkpoint, Job, Peer, Phase, Seal, Spec
from phalanx_train.util.aio import Tasks
from tests.cold.writer import SALT, command
from tests.harness.machine import TIMEOUT

RANKS = 2 * SHARDS_AT_ONCE


class Hooked(Folder):
    """Calls `before` with the step and the rank of each shard that it is about to write."""

    def __init__(self, root, before):
        super().__init__(root)
        self._before = before

    def write(self, folder, file, data):
        if file.startswith("rank-"):
            self._before(step_of(folder), int(file.split("-")[1]))
        super().write(folder, file, data)


class Node:
    """The only member of a job, with steps 1 and 2 in its vault."""

    def __init__(self, root, before, timeout=0.0):
        me = Peer("a", "1", "127.0.0.1", 1, RANKS)
        job = Job(run=1, key="k", spec=Spec("0", 1, 1, cold_every=0), epoch=1, phase=Phase.RUN, members=(me,))
        self.errors, self._vault, self.cold_store = [], Vault(), ColdStore(Hooked(root, before))
        self.cold_store.launch = take(self.cold_store, "0" * 16, 1, Request(), [command("train.py")], SALT)
        reporter, self._tasks = SimpleNamespace(final_write_ended=lambda _: None), Tasks(self.errors.append)
        self._view = SimpleNamespace(job=job, me=me, outage=None)
        self.cold_writer = ColdWriter(self._view, reporter, None, self._tasks, self._vault, self.cold_store, timeout)

    async def __aenter__(self):
        for step in (1, 2):
            for rank in range(RANKS):
                slot = self._vault.reserve(1, rank, Checkpoint(1, step), 4096)
                self._vault.fill(1, slot, await slot.buffer.checksum())
        return self

    async def __aexit__(self, *_):
        await self._tasks.close()
        assert not self.errors

    async def finish(self):
        self._view.job = replace(self._view.job, phase=Phase.SUCCEEDED)
        async with asyncio.timeout(TIMEOUT):
            await self.cold_writer.finish(Seal(checkpoint=Checkpoint(1, 2), ranks=RANKS, manifest=""), False)

    @property
    def saved(self):
        checkpoint = self.cold_store.newest(lambda _: None)
        return checkpoint and checkpoint.manifest.step


def last_write(root, before, timeout=0.0):
    async def run():
        async with Node(root, before, timeout) as node:
            await node.finish()
            return node.saved

    return asyncio.run(run())


def test_shards_are_written_together_and_only_so_many_at_once(tmp_path):
    together, turns = threading.Barrier(SHARDS_AT_ONCE), threading.BoundedSemaphore(SHARDS_AT_ONCE)

    def before(step, rank):
        assert turns.acquire(blocking=False)
        together.wait(TIMEOUT)
        turns.release()

    assert last_write(tmp_path, before) == 2


def test_only_the_shard_that_failed_is_written_again(tmp_path):
    tried = []

    def before(step, rank):
        tried.append(rank)
        if rank == 3 and tried.count(3) < 3:
            raise OSError("503 Slow Down")

    assert last_write(tmp_path, before, timeout=TIMEOUT) == 2
    assert sorted(tried) == sorted([*range(RANKS), 3, 3])


def test_a_last_write_that_goes_on_failing_says_why(tmp_path):
    def before(step, rank):
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(UnsavedError, match=r"step 2 could not be saved to .*No space left on device") as raised:
        last_write(tmp_path, before)
    assert raised.value.exit_code == 75


def test_the_last_write_does_not_wait_for_a_routine_one(tmp_path):
    began, stuck = threading.Event(), threading.Event()

    def before(step, rank):
        if step == 1:
            began.set()
            stuck.wait()
            raise OSError("the test is over")

    async def run():
        async with Node(tmp_path, before) as node:
            node.cold_writer.begin(Checkpoint(1, 1), range(RANKS))
            assert await asyncio.to_thread(began.wait, TIMEOUT)
            await node.finish()
            return node.saved

    try:
        assert asyncio.run(run()) == 2
    finally:
        stuck.set()


def test_a_routine_write_of_the_last_step_is_not_made_twice(tmp_path):
    tried = []

    async def run():
        async with Node(tmp_path, lambda step, rank: tried.append(rank)) as node:
            node.cold_writer.begin(Checkpoint(1, 2), range(RANKS))
            await node.finish()
            return node.saved

    assert asyncio.run(run()) == 2 and sorted(tried) == list(range(RANKS))


@pytest.mark.parametrize(
    ("failures", "elapsed", "timeout", "pause"),
    [
        (1, 0, 60, 0.25),
        (3, 1, 60, 1),
        (5000, 30, 60, 5),
        (9, 59, 60, 1),
        (9, 60, 60, None),
        (1, 0, 0, 0),
        (2, 0, 0, None),
    ],
)
def test_the_pause_before_a_retry(failures, elapsed, timeout, pause):
    assert retry_pause(failures, elapsed, timeout) == pause
