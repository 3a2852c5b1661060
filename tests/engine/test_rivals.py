"""What an engine makes of other jobs on the same etcd."""

import asyncio
import secrets

from phalanx_train.protocol.keys import Keys
from phalanx_train.protocol.records import Claim, encode
from phalanx_train.store.types import Delete, Put, Span, Txn
from tests.engine.crowd import Cast, Extra
from tests.harness.machine import eventually


async def test_a_job_outlives_another_jobs_record_that_it_cannot_read(etcd, caplog):
    cast, other = Cast(etcd.endpoint, secrets.token_hex(4), 1, 2), Keys(secrets.token_hex(4))
    extra = await Extra(cast, 0).join()
    membership = extra.membership
    try:
        await extra.sees(1)
        claim = Put(other.claim, encode(Claim(nodes=(membership.view.me.node,))))
        await membership.store.transact(Txn((), (claim, Put(other.job, b'{"format": 99}'))))
        await asyncio.to_thread(eventually, lambda: membership.view.error or other.job_id in caplog.text, "a warning")
        assert not membership.view.error and "has format 99" in caplog.text
    finally:
        await membership.store.transact(Txn((), (Delete(Span(other.claim)), Delete(Span(other.job)))))
        await extra.client.leave(0)
