import pytest
from hypothesis import given
from hypothesis import strategies as st

from phalanx_train import StaleEpochError
from phalanx_train.checkpoint.vault import Vault
from phalanx_train.protocol.records import START, Checkpoint
from phalanx_train.protocol.sealing import Retention

SIZE = 4096


def store(vault, checkpoint, rank=0):
    slot = vault.reserve(checkpoint.epoch, rank, checkpoint, SIZE)
    vault.fill(checkpoint.epoch, slot, "sum")
    return slot


def held(vault):
    return [(holding.checkpoint, *holding.checksums) for holding in vault.holdings()]


@given(st.lists(st.sampled_from(["sealed", "no answer", "answered late"]), max_size=30))
def test_three_reused_buffers_always_hold_what_is_or_may_be_the_newest_seal(outcomes):
    vault, sealed, doubtful, buffers = Vault(), START, None, set()
    vault.begin(1, START)
    for step, outcome in enumerate(outcomes, start=1):
        checkpoint = Checkpoint(1, step)
        buffers.add(store(vault, checkpoint).buffer.serial)
        assert all(vault.find(0, each) for each in {sealed, doubtful} - {START, None})
        if doubtful and outcome == "answered late":
            sealed, doubtful = doubtful, None
        elif not doubtful:
            sealed, doubtful = (checkpoint, None) if outcome == "sealed" else (sealed, checkpoint)
        vault.settle(Retention(checkpoint, sealed, doubtful))
    assert len(buffers) <= 3 and vault.nbytes <= 3 * SIZE


def test_a_half_written_shard_is_never_listed_and_cannot_be_finished_after_its_epoch():
    vault = Vault()
    torn = vault.reserve(1, 0, Checkpoint(1, 1), SIZE)
    assert not held(vault)
    vault.fence(1)
    with pytest.raises(StaleEpochError):
        vault.fill(1, torn, "sum")
    assert store(vault, Checkpoint(2, 1)).buffer is not torn.buffer, "a zombie may still have that one mapped"


def test_a_rollback_forgets_the_dead_branch():
    vault = Vault()
    for step in (1, 2):
        store(vault, Checkpoint(1, step))
    vault.begin(2, Checkpoint(1, 1))
    assert held(vault) == [(Checkpoint(1, 1), 0)]


def test_ranks_that_have_moved_away_are_kept_until_the_next_seal():
    vault, old, new = Vault(), Checkpoint(1, 1), Checkpoint(2, 2)
    store(vault, old, rank=7)
    vault.begin(2, old)
    store(vault, new, rank=0)
    vault.settle(Retention(new, old, doubtful=new))
    assert held(vault) == [(old, 7), (new, 0)]
    vault.settle(Retention(Checkpoint(2, 3), new))
    assert held(vault) == [(new, 0)]
