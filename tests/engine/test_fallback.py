"""When an agent that the job does not name runs the engine."""

import asyncio
import secrets

from phalanx_train.store.types import Delete, Span, Txn
from tests.engine.crowd import Cast, Extra
from tests.harness.machine import eventually


async def test_a_fallback_engine_stops_when_the_named_one_comes_back(etcd, monkeypatch):
    running = set()

    class IdleEngine:
        """It appoints nobody, as when the named engines return before a fallback has decided anything."""

        def __init__(self, store, view, lease):
            self._node = view.me.node

        async def run(self):
            running.add(self._node)
            try:
                await asyncio.Event().wait()
            finally:
                running.remove(self._node)

    async def engines_become(*agents):
        nodes = {agent.view.me.node for agent in agents}
        await asyncio.to_thread(eventually, lambda: running == nodes, f"the engine to run on {nodes} alone")

    monkeypatch.setattr("phalanx_train.engine.membership.Engine", IdleEngine)
    cast = Cast(etcd.endpoint, secrets.token_hex(4), 2, lease_ttl=3)
    extras = [await Extra(cast, index).join() for index in range(2)]
    named, other = (extra.membership for extra in extras)
    try:
        await engines_become(named)
        await other.store.transact(Txn((), (Delete(Span(named.view.keys.agent(named.view.me.node))),)))
        await engines_become(named, other)
        named.reporter.warm(True)  # which writes its record again
        await engines_become(named)
        assert other.view.job.engines == (named.view.me.node,)
    finally:
        await asyncio.gather(*(extra.client.leave(0) for extra in extras))
