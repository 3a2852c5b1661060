import asyncio
import dataclasses
import secrets
from unittest import mock

import pytest

from phalanx_train.engine.settings import SMALL_JOB
from phalanx_train.errors import UnfitError, UsageError
from phalanx_train.protocol.records import Fault
from phalanx_train.store.client import GatewayStore
from tests.engine.crowd import LAST_STEP, Cast, Extra, meter
from tests.harness.machine import TIMEOUT

FEW, MANY = 8, 40


@pytest.fixture
async def enter():
    extras = []

    async def join(cast, index):
        extras.append(Extra(cast, index))
        return await asyncio.wait_for(extras[-1].join(), TIMEOUT)

    yield join
    await asyncio.gather(*(extra.client.runtime.tasks.close() for extra in extras))
    await asyncio.gather(*(extra.client.leave(0) for extra in extras))


def cast_of(etcd, size):
    return Cast(etcd.endpoint, secrets.token_hex(4), size, lease_ttl=600)  # so that nothing periodic is counted


async def cost_of_a_reformation(etcd, enter, size):
    """For each agent, when every member reports a fault and one is replaced."""
    cast = cast_of(etcd, size)
    gang = [await enter(cast, 0), *await asyncio.gather(*(enter(cast, index) for index in range(1, size)))]
    await asyncio.gather(*(extra.sees(1) for extra in gang))
    spare = await enter(cast, size)
    await gang[0].seal()

    before = meter(etcd)
    lost = gang.pop().membership
    await lost.runtime.tasks.close()
    await lost.store.revoke(lost.lease.id)
    for extra in gang:
        extra.membership.reporter.propose(Fault.RETRY, "its peer has gone")
    await asyncio.gather(*(extra.sees(2) for extra in (*gang, spare)))
    after = meter(etcd)

    job = gang[-1].membership.view.job
    assert (job.restore.step, len(job.sources)) == (LAST_STEP, size - 1) and spare.membership.view.me in job.members
    return {name: (after[name] - before[name]) / size for name in ("requests", "messages_out", "bytes_in", "bytes_out")}


async def test_a_reformation_costs_each_agent_no_more_in_a_larger_job(etcd, enter, monkeypatch):
    """With the whole record sent to every agent, the bytes for each grow with the gang."""
    monkeypatch.setattr("phalanx_train.protocol.view.JOINING_WINDOW", 0)
    few, many = [await cost_of_a_reformation(etcd, enter, size) for size in (FEW, MANY)]
    assert all(0 < many[name] < 2 * few[name] for name in few), (few, many)


async def test_joining_a_large_job_does_not_read_every_agents_record(etcd, enter, monkeypatch):
    cast, spans, read = cast_of(etcd, SMALL_JOB + 1), [], GatewayStore.read
    keys = (await enter(cast, 0)).membership.view.keys
    monkeypatch.setattr(GatewayStore, "read", lambda store, span: spans.append((store, span)) or read(store, span))
    newcomer = (await enter(cast, 1)).membership
    first = spans.index((newcomer.store, keys.notices))  # what follows may be its engine's
    assert not any(span.holds(keys.agent("another")) for store, span in spans[:first] if store is newcomer.store)


async def test_a_large_job_still_refuses_a_namesake_and_other_settings(etcd, enter):
    cast = cast_of(etcd, SMALL_JOB + 1)
    await enter(cast, 0)
    with pytest.raises(UsageError, match="already has a live agent"):
        await enter(cast, 0)
    with pytest.raises(UnfitError, match="--lease-ttl is 7 here"):
        await enter(dataclasses.replace(cast, lease_ttl=7), 1)


async def test_nobody_joins_a_large_job_on_the_word_of_a_dead_engine(etcd, enter):
    cast = cast_of(etcd, SMALL_JOB + 1)
    dead = (await enter(cast, 0)).membership
    await dead.runtime.tasks.close()  # its record stays, and its port refuses
    read, looked = GatewayStore.read, asyncio.Event()

    async def spy(store, span):
        if span == dead.view.keys.everything:
            looked.set()
        return await read(store, span)

    with mock.patch.object(GatewayStore, "read", spy):
        joining = asyncio.create_task(enter(cast, 1))
        await asyncio.wait_for(looked.wait(), TIMEOUT)
    joining.cancel()
    assert len((await dead.store.read(dead.view.keys.agents)).entries) == 1
