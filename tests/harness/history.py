"""Reads back everything that the protocol of some jobs has written to etcd."""

import asyncio
import contextlib
import secrets
from concurrent.futures import ThreadPoolExecutor

from phalanx_train.protocol.keys import CLAIMS, JOBS, Keys
from phalanx_train.store.endpoint import Endpoint
from phalanx_train.store.types import Put, Span, StoreUnavailableError, Txn
from tests.harness.machine import TIMEOUT, eventually


def revision_of(endpoint):
    """etcd's revision now, or None for any other store, or one that does not answer."""

    async def read(store):
        return (await store.read(Span("/"))).revision

    return _ask(endpoint, read) if endpoint.startswith("etcd://") else None


def changes_of(jobs):
    """In order, from before the first of the jobs began."""
    ids, end = {job.id for job in jobs}, f"/phalanx/test/{secrets.token_hex(8)}"

    async def read(store):
        await store.transact(Txn((), (Put(end, b""),)))
        changes = []
        async with contextlib.aclosing(store.watch(Span.prefix("/phalanx/"), jobs[0].began_at)) as watch:
            while not any(change.key == end for change in changes):
                changes += await anext(watch)
        return changes

    changes = eventually(lambda: _ask(jobs[0].endpoint, read), "etcd's history")
    ours = [c for c in changes if (JOBS.holds(c.key) or CLAIMS.holds(c.key)) and Keys.of(c.key).job_id in ids]
    return [change for change in ours if change.key != Keys.of(change.key).tally]


def _ask(endpoint, question):
    async def ask():
        store = Endpoint.parse(endpoint).client(TIMEOUT)
        try:
            with contextlib.suppress(StoreUnavailableError):
                return await asyncio.wait_for(question(store), TIMEOUT)
        finally:
            await store.close()

    with ThreadPoolExecutor(1) as thread:  # the test may have an event loop of its own
        return thread.submit(asyncio.run, ask()).result()
