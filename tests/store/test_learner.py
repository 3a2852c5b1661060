"""An etcd member that is still a learner refuses every request, with code 14 up to etcd 3.5 and code 9 from 3.6."""

import asyncio
import contextlib

import pytest
from aiohttp import web

from phalanx_train.store.endpoint import Endpoint
from phalanx_train.store.types import Put, Span, StoreUnavailableError, Txn
from tests.harness.etcd import Etcd
from tests.harness.machine import TIMEOUT, free_port

REFUSAL = "etcdserver: rpc not supported for learner"


@contextlib.asynccontextmanager
async def refusing(code, message):
    """A member that answers as etcd's gateway does."""

    async def refuse(request):
        error = {"code": code, "message": message}
        is_stream = request.path in ("/v3/watch", "/v3/lease/keepalive")
        return web.json_response({"error": error} if is_stream else error, status=400 if code == 9 else 503)

    runner = web.ServerRunner(web.Server(refuse))
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", port := free_port()).start()
        yield port
    finally:
        await runner.cleanup()


@contextlib.asynccontextmanager
async def client(*ports):
    store = Endpoint.parse("etcd://" + ",".join(f"127.0.0.1:{port}" for port in ports)).client(TIMEOUT)
    try:
        yield store
    finally:
        await store.close()


async def check_that_each_call_moves_on(learner, voter, root):
    async with client(learner, voter) as store:
        assert await store.transact(Txn((), (Put(root + "a", b"1"),)))
    async with client(learner, voter) as store:
        assert [entry.value for entry in (await store.read(Span(root + "a"))).entries] == [b"1"]
    async with client(learner, voter) as store:
        lease = await store.grant(60)
    async with client(learner, voter) as store:
        await store.renew(lease)
    async with client(learner, voter) as store:
        with pytest.raises(StoreUnavailableError, match="not supported for learner"):
            await asyncio.wait_for(anext(store.watch(Span(root), 0)), TIMEOUT)
        assert await asyncio.wait_for(anext(store.watch(Span(root), 0)), TIMEOUT) == []


@pytest.mark.parametrize("code", [14, 9])
async def test_a_request_that_a_learner_refuses_goes_to_the_next_member(etcd, root, code):
    async with refusing(code, REFUSAL) as learner:
        await check_that_each_call_moves_on(learner, etcd.ports[0], root)


async def test_a_request_that_a_real_learner_refuses_goes_to_the_next_member(tmp_path, root):
    with Etcd(tmp_path, 1) as cluster:
        await check_that_each_call_moves_on(cluster.add_learner(), cluster.ports[0], root)


async def test_any_failed_precondition_of_etcd_is_an_outage():
    async with refusing(9, "etcdserver: not capable") as member, client(member) as store:
        with pytest.raises(StoreUnavailableError, match="not capable"):
            await store.read(Span("/"))
