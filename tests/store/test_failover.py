"""The client and its mirrors, while etcd members die and freeze."""

import asyncio
import contextlib

import pytest

from phalanx_train.net.address import Address
from phalanx_train.store.types import Put, Span, StoreUnavailableError, Txn
from tests.harness.machine import TIMEOUT


def members(cluster, first):
    ports = cluster.ports[first:] + cluster.ports[:first]
    return [Address("127.0.0.1", port) for port in ports]


async def retry(store, key, value):
    async with asyncio.timeout(TIMEOUT):
        while True:
            with contextlib.suppress(StoreUnavailableError):
                return await store.transact(Txn((), (Put(key, value),)))
            await asyncio.sleep(0.05)


@pytest.mark.parametrize("fault", ["kill", "freeze"])
async def test_writes_watches_and_leases_move_on_when_the_leader_fails(etcd_of_three, connect, follow, root, fault):
    leader = etcd_of_three.leader()
    store = connect(*members(etcd_of_three, leader), timeout=2)
    lease, follower = await store.grant(60), follow(store)
    await retry(store, root + "a", b"1")
    await follower.shows(a=b"1")

    getattr(etcd_of_three, fault)(leader)
    await retry(store, root + "a", b"2")
    await follower.shows(a=b"2")
    await store.renew(lease)


async def test_a_watch_hears_that_the_quorum_is_lost_and_a_mirror_waits_for_it(etcd_of_three, connect, follow, root):
    store = connect(*members(etcd_of_three, 0), timeout=2)
    follower, revision = follow(store), await retry(store, root + "a", b"1")
    watch = connect(members(etcd_of_three, 0)[0]).watch(Span(root), revision)
    assert await anext(watch) == []

    etcd_of_three.kill(1)
    etcd_of_three.kill(2)
    with pytest.raises(StoreUnavailableError):
        await asyncio.wait_for(anext(watch), TIMEOUT)
    etcd_of_three.start(1)
    await retry(store, root + "a", b"2")
    await follower.shows(a=b"2")


async def test_a_watch_is_not_left_on_a_member_that_was_given_up_as_it_was_made(etcd_of_three, connect, root):
    store = connect(*members(etcd_of_three, follower := (etcd_of_three.leader() + 1) % 3), timeout=2)
    post, answered, go_on = store._post, asyncio.Event(), asyncio.Event()

    async def late(member, path, *rest):
        response = await post(member, path, *rest)
        if path == "watch":
            answered.set()
            await go_on.wait()
        return response

    store._post, store._timeout = late, TIMEOUT
    first = asyncio.ensure_future(anext(store.watch(Span(root), await retry(store, root + "a", b"1"))))
    await asyncio.wait_for(answered.wait(), TIMEOUT)
    store._timeout = 2
    etcd_of_three.freeze(follower)
    await retry(store, root + "a", b"2")
    go_on.set()
    with pytest.raises(StoreUnavailableError, match="was given up"):
        await asyncio.wait_for(first, TIMEOUT)
