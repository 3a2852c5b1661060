"""Gloo's real errors are told apart by their text, since all of them are plain RuntimeErrors."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from phalanx_train.compat.collective_errors import mentions_lost_peer, mentions_timeout
from tests.harness.machine import TIMEOUT


@pytest.fixture
def ranks(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = dist.HashStore()
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(lambda rank: dist.ProcessGroupGloo(store, rank, 2, timedelta(seconds=TIMEOUT)), (0, 1)))


def error_of(group, tensors, seconds=TIMEOUT):
    options = dist.AllreduceOptions()
    options.timeout = timedelta(seconds=seconds)
    with pytest.raises(RuntimeError) as raised:
        group.allreduce(tensors, options).wait()
    assert raised.type is RuntimeError, "torch now has a type for this error: go by that, and not by its text"
    return str(raised.value)


def test_a_rank_that_never_arrives_gives_a_timeout(ranks):
    text = error_of(ranks[0], [torch.ones(1)], seconds=0.1)
    assert mentions_timeout(text) and not mentions_lost_peer(text)


def test_a_rank_that_has_gone_gives_a_lost_peer(ranks):
    del ranks[1]
    text = error_of(ranks[0], [torch.ones(1)])
    assert mentions_lost_peer(text) and not mentions_timeout(text)


def test_a_bad_argument_gives_neither(ranks):
    text = error_of(ranks[0], [torch.ones(1, dtype=torch.uint16)])
    assert not mentions_timeout(text) and not mentions_lost_peer(text)
