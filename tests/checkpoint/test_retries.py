"""The retries that have a deadline: their pauses, and the error with which they give up. The clock is simulated."""

import asyncio
from types import SimpleNamespace

import pytest
import tenacity

from phalanx_train.checkpoint.cold.store import DamagedError
from phalanx_train.checkpoint.fetch import CheckpointError
from phalanx_train.checkpoint.restore_source import ColdReader
from phalanx_train.errors import PhalanxError, UsageError
from phalanx_train.net import identity
from phalanx_train.protocol.records import Fault, Job, Spec

READER = ColdReader(Job(run=1, key="k", epoch=1, spec=Spec("0", 1, 1, join_timeout=15)))


@pytest.fixture
def pauses(monkeypatch):
    slept = []

    async def sleep(seconds):
        slept.append(seconds)
        assert len(slept) < 100

    monkeypatch.setattr(asyncio, "sleep", sleep)
    monkeypatch.setattr(tenacity, "time", SimpleNamespace(monotonic=lambda: sum(slept)))
    return slept


def failing(times, error, result=None):
    errors = [error] * times

    def call(*_):
        if errors:
            raise errors.pop()
        return result

    return call


async def test_a_read_of_the_cold_tier_outlasts_an_outage_and_warns_once(pauses, caplog):
    assert await READER.read("step", failing(3, OSError("503"), "shard")) == "shard"
    assert pauses == [0.1, 0.3, 0.7]
    assert caplog.messages == ["cannot read the cold tier (503); trying for up to 15 s"]


@pytest.mark.parametrize(
    ("error", "folder", "fault", "spoilt", "expected"),
    [
        (OSError("why"), "step", Fault.CUT_OFF, "", [0.1, 0.3, 0.7, 1.5, 3.1, 5, 5]),
        (PermissionError("why"), "step", Fault.CUT_OFF, "", []),
        (DamagedError("why"), "step", Fault.RETRY, "step", []),
        (DamagedError("why"), "", Fault.ABORT, "", []),
        (PhalanxError("why"), "step", Fault.ABORT, "", []),
    ],
)
async def test_a_read_of_the_cold_tier_that_goes_on_failing(pauses, error, folder, fault, spoilt, expected):
    with pytest.raises(CheckpointError, match="why") as raised:
        await READER.read(folder, failing(100, error))
    assert (raised.value.fault, raised.value.spoilt, pauses) == (fault, spoilt, expected)


async def test_a_local_address_may_resolve_late(pauses, monkeypatch):
    monkeypatch.setattr(identity, "resolve", failing(2, OSError("unknown"), "127.0.0.1"))
    assert await identity.own_address("pod", (), 2) == "pod"
    assert pauses == [0.5] * 2


async def test_a_local_address_that_never_resolves_is_refused(pauses, monkeypatch):
    monkeypatch.setattr(identity, "resolve", failing(100, OSError("unknown")))
    with pytest.raises(UsageError, match=r"--local-addr pod does not resolve \(unknown\)"):
        await identity.own_address("pod", (), 2)
    assert pauses == [0.5] * 4
