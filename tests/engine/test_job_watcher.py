"""A `JobWatcher` on a store whose watch the test holds, so that each way of falling behind happens for certain."""

import asyncio

import pytest
from msgspec.structs import replace

from phalanx_train.engine.job_view import JobWatcher
from phalanx_train.protocol.amendment import publish
from phalanx_train.protocol.records import encode
from phalanx_train.protocol.view import RecordCache
from phalanx_train.store.types import Delete, Put, Span, StoreUnavailableError, Txn
from phalanx_train.util.aio import Notifier, Tasks
from tests.harness.machine import TIMEOUT
from tests.protocol.stage import running

NEVER, OFTEN = 10 * TIMEOUT, 0.001  # between audits


class Bench:
    def __init__(self):
        self.stage = running()
        self.keys, self.record_cache = self.stage.keys, RecordCache(self.stage.keys)
        self.watching = self.answering = True
        self.whole_reads = self.audits = self.outages = 0
        self.shown, self.errors, self.notifier = [], [], Notifier()
        self.tasks = Tasks(lambda error: (self.errors.append(error), self.notifier.notify()))

    async def start(self, audit_every=NEVER):
        JobWatcher(self, self.record_cache, audit_every, self._on_change).start(self.tasks)
        await self.agrees()

    async def read(self, span):
        snapshot = self.stage.store.read(span)
        if span.holds(self.keys.job):
            self.whole_reads += 1
            self.notifier.notify()
            await asyncio.sleep(0)
            if self.outages:
                self.outages -= 1
                raise StoreUnavailableError
            await self.until(lambda: self.answering)
        return snapshot

    async def transact(self, txn):
        self.audits += 1
        self.notifier.notify()
        return self.stage.store.transact(txn)

    async def watch(self, span, after):
        store = self.stage.store
        while True:
            await self.notifier.until(lambda: self.watching and store.revision > after)  # noqa: B023
            changes, after = store.changes(span, after), store.revision
            yield changes

    def write(self, *writes):
        assert self.stage.store.transact(Txn((), writes))
        self.notifier.notify()

    def rewrite(self, reason):
        self.write(*publish(self.keys, self.stage.seen_job, replace(self.stage.job, reason=reason)))

    def overwrite(self, reason):
        """As a writer that knows of no amendments."""
        self.write(Put(self.keys.job, encode(replace(self.stage.job, reason=reason))))

    async def until(self, condition):
        assert await self.notifier.until(lambda: self.errors or condition(), TIMEOUT) and not self.errors

    async def agrees(self):
        self.notifier.notify()
        job = self.stage.seen_job
        await self.until(lambda: self.shown[-1:] == [(job.record, job.revision)])

    def _on_change(self):
        seen = self.record_cache.job
        self.shown.append(seen and (seen.record, seen.revision))
        self.notifier.notify()
        if seen is None:
            raise asyncio.CancelledError  # an agent ends here


@pytest.fixture
async def bench():
    made = Bench()
    yield made
    await made.tasks.close()
    assert not made.errors
    revisions = [shown[1] for shown in made.shown if shown]
    assert revisions == sorted(revisions)


async def test_a_reformation_is_followed_without_reading_the_record(bench):
    await bench.start()
    bench.stage.checkpoint(3, ["ab", "ab"])
    bench.stage.kill("b")
    bench.stage.run()
    await bench.agrees()
    assert bench.stage.gang == "ac" and bench.whole_reads == 1


async def test_the_record_is_read_when_compaction_has_taken_an_amendment(bench):
    await bench.start()
    bench.watching = False
    for reason in ("missed", "kept"):
        bench.rewrite(reason)
    bench.stage.store.compact(bench.stage.seen_job.revision)
    bench.watching = True
    await bench.agrees()
    assert bench.whole_reads == 2


@pytest.mark.parametrize("junk", [b"", b"junk", b'{"format":2}', b"{}"])
async def test_the_record_is_read_when_its_amendment_is_no_use(bench, junk):
    await bench.start()
    bench.write(Put(bench.keys.job, encode(replace(bench.stage.job, reason="new"))), Put(bench.keys.amendment, junk))
    await bench.agrees()
    bench.rewrite("newer")
    await bench.agrees()
    assert bench.whole_reads == 2


async def test_a_read_that_fails_is_made_again(bench):
    await bench.start()
    bench.outages = 1
    bench.overwrite("unannounced")
    bench.rewrite("on another base")
    await bench.agrees()
    assert bench.whole_reads == 3


async def test_an_amendment_that_comes_during_a_read_is_not_lost(bench):
    await bench.start()
    bench.answering = False
    bench.overwrite("unannounced")
    bench.rewrite("on another base")
    await bench.until(lambda: bench.whole_reads == 2)
    heard = len(bench.shown)
    bench.rewrite("after the read")
    await bench.until(lambda: len(bench.shown) > heard)
    bench.answering = True
    await bench.agrees()


async def test_a_record_written_with_no_amendment_is_found_by_the_audit(bench):
    await bench.start(OFTEN)
    await bench.until(lambda: bench.audits > 2)
    assert bench.whole_reads == 1
    bench.overwrite("by an earlier release")
    await bench.agrees()


async def test_an_audit_does_not_read_the_record_because_the_watch_is_slow(bench):
    await bench.start(OFTEN)
    bench.watching = False
    bench.rewrite("on its way")
    await bench.agrees()
    assert bench.whole_reads == 1


async def test_a_job_that_the_first_release_wrote_has_no_amendment_and_opens(bench):
    bench.write(Delete(Span(bench.keys.amendment)))
    await bench.start()
    bench.rewrite("new")
    await bench.agrees()
    assert bench.whole_reads == 1


@pytest.mark.parametrize("alone", [True, False])
async def test_a_deleted_record_is_noticed(bench, alone):
    await bench.start(OFTEN if alone else NEVER)
    bench.write(Delete(Span(bench.keys.job) if alone else bench.keys.everything))
    await bench.until(lambda: bench.shown[-1] is None)
