"""What only the embedded store has: an incarnation, a secret and a bounded history."""

import pytest

from phalanx_train.store.memory import MemoryStore
from phalanx_train.store.types import CompactedError, Put, Span, StoreError, StoreLostError, Txn
from tests.harness.machine import free_port
from tests.store.conftest import embedded


async def test_a_store_of_another_incarnation_is_refused_before_anything_is_written_to_it(connect):
    port = free_port()
    async with embedded(port=port) as address:
        store = connect(address)
        await store.read(Span("/"))
    async with embedded(port=port):
        with pytest.raises(StoreLostError, match="not the store that the job started on"):
            await store.transact(Txn((), (Put("/", b""),)))
        assert not (await connect(address).read(Span("/"))).entries


@pytest.mark.parametrize("offered", ["", "sesame", "öpen sesame "])
async def test_a_secret_keeps_others_out_and_is_never_repeated(connect, offered):
    async with embedded(secret="öpen sesame") as address:
        assert await connect(address, secret="öpen sesame").grant(5)
        with pytest.raises(StoreError, match="PHALANX_SECRET") as refusal:
            await connect(address, secret=offered).read(Span("/"))
        assert "sesame" not in str(refusal.value)


def test_history_is_bounded():
    store = MemoryStore(history=3)
    revisions = [store.transact(Txn((), (Put("/", b""),))) for _ in range(5)]
    assert [change.revision for change in store.changes(Span("/"), revisions[1])] == revisions[2:]
    with pytest.raises(CompactedError):
        store.changes(Span("/"), revisions[0])
