"""Fetching a shard to restore, from real agent ports on loopback."""

import contextlib

import pytest

from phalanx_train.checkpoint.fetch import CheckpointError, obtain
from phalanx_train.checkpoint.messages import FetchShard
from phalanx_train.checkpoint.transfer import ShardClient, VaultService
from phalanx_train.checkpoint.vault import Vault
from phalanx_train.net import peers
from phalanx_train.net.address import listen, port_of
from phalanx_train.protocol.records import START, Checkpoint, Fault, Job, Peer, Source, Spec
from phalanx_train.util.aio import Notifier, Tasks

KEY, SEALED, LEASE_TTL = "key", Checkpoint(1, 5), 1
ME = Peer("me", "me", "127.0.0.1", 0, 1)


@pytest.fixture
async def holder(monkeypatch):
    """Starts a holder. A silent one accepts connections and says nothing, for longer than the restore's deadline."""
    monkeypatch.setattr(peers, "HANDSHAKE_TIMEOUT", 1.1 * LEASE_TTL)
    errors = []
    tasks = Tasks(errors.append)
    with contextlib.ExitStack() as stack:

        async def start(name, kind):
            listener = stack.enter_context(listen("127.0.0.1", 0))
            if kind != "silent":
                vault = Vault()
                vault.begin(1, START)
                if kind == "good":
                    slot = vault.reserve(1, 0, SEALED, 4096)
                    slot.buffer.view[:] = b"w" * 4096
                    vault.fill(1, slot, await slot.buffer.checksum())
                server = peers.PeerServer(listener, name, tasks)
                server.set_key(KEY)
                server.route(FetchShard, VaultService(vault, Notifier()).fetch)
            return Peer(name, name, "127.0.0.1", port_of(listener), 1)

        yield start
        await tasks.close()
    assert not errors


async def restore(holder, kinds):
    sources = tuple([Source(await holder(f"{kind}{index}", kind), (0,)) for index, kind in enumerate(kinds)])
    spec = Spec("0", 1, 1, lease_ttl=LEASE_TTL)
    job = Job(run=1, key=KEY, spec=spec, epoch=2, members=(ME,), restore=SEALED, sources=sources)
    vault = Vault()
    vault.begin(2, SEALED)
    with contextlib.closing(peers.Pool(KEY)) as pool:
        return bytes((await obtain(vault, ShardClient(vault, pool), job, ME, 0)).buffer.view)


@pytest.mark.parametrize("kinds", [("silent", "good"), ("silent", "empty", "silent", "good")], ids=" ".join)
async def test_every_holder_is_tried_however_long_the_earlier_ones_take_to_fail(holder, kinds):
    assert await restore(holder, kinds) == b"w" * 4096


async def test_a_new_epoch_is_asked_for_once_every_holder_has_failed(holder):
    with pytest.raises(CheckpointError, match="cannot fetch rank 0's shard of step 5 from silent0") as raised:
        await restore(holder, ("silent", "empty"))
    assert raised.value.fault is Fault.RETRY
