"""When `--snapshot-every auto` takes a snapshot. The clock is simulated."""

import asyncio
import math
from types import SimpleNamespace

import msgspec
import pytest

from phalanx_launcher.agent import snapshot_timing
from phalanx_launcher.agent.snapshot_timing import (
    BUDGET,
    FIRST_PAUSE,
    SnapshotHistory,
    SnapshotTimer,
    lead_at,
    pause_after,
    resumed,
)
from phalanx_train.checkpoint.messages import Vote
from phalanx_train.errors import StaleEpochError
from phalanx_train.ipc.control import ControlPage
from phalanx_train.protocol.faults import MAX_FUTILE_RESTARTS
from phalanx_train.protocol.records import Cause, Fault, Job, Spec
from phalanx_train.util.aio import Notifier


def job_after(fault, reached, epoch=2):
    return Job(run=1, key="k", spec=Spec("0", 2, 2), epoch=epoch, cause=Cause(fault, 1, "a", ""), reached=reached)


def with_faults(cost, *gaps, fault=Fault.CRASH):
    history = SnapshotHistory(1, cost)
    for gap in gaps:
        history = resumed(history._replace(quiet=history.quiet + gap), job_after(fault, history.furthest + 1))
    return history


def test_auto_leaves_the_time_that_its_budget_asks_for_and_bids_a_few_steps_ahead():
    assert pause_after(with_faults(0.3)) == pytest.approx(20) and pause_after(with_faults(1e-6)) == 0.25
    assert pause_after(SnapshotHistory()) == pause_after(with_faults(0, 5)) == FIRST_PAUSE
    assert [lead_at(rate) for rate in (0, 1, 30, 1e6)] == [1, 1, 2, 4]


@pytest.mark.parametrize(("cost", "gap"), [(0.02, 20), (0.3, 60), (5, 3600)])
def test_after_faults_no_other_pause_loses_less(cost, gap):
    def lost(pause):
        return cost / pause + pause / 2 / gap

    chosen = pause_after(with_faults(cost, gap, gap, gap))
    assert chosen < cost / BUDGET
    assert lost(chosen) < min(lost(0.95 * chosen), lost(1.05 * chosen))


@pytest.mark.parametrize("fault", Fault)
def test_every_fault_shortens_the_pause_and_a_planned_move_does_not(fault):
    assert (pause_after(with_faults(0.3, 60, fault=fault)) < 19) == (fault is not Fault.MOVE)


def test_rare_faults_never_lengthen_the_pause_and_it_grows_back_when_faults_stop():
    assert pause_after(with_faults(0.3, 1e6)) == pytest.approx(20)
    pauses = [pause_after(with_faults(0.3, 60, 60)._replace(quiet=quiet)) for quiet in (0, 360, 1e4, 1e6)]
    assert pauses == pytest.approx([6, 12, 20, 20])


def test_a_long_calm_is_forgotten_once_faults_are_frequent():
    assert pause_after(with_faults(0.3, 1e6, 60, 60, 60, 60)) == pytest.approx(6)


@pytest.mark.parametrize("cost", [0.005, 0.3, 5])
def test_a_script_that_always_fails_at_one_step_uses_up_its_restarts(cost):
    step_seconds = 0.01
    for fails_at in range(50, 50_000, 137):
        history, sealed, futile, restarts = SnapshotHistory(1, cost), 1, 0, 0
        while futile < MAX_FUTILE_RESTARTS:
            restored, quiet = sealed, history.quiet
            while True:
                pause = pause_after(history._replace(quiet=quiet + (sealed - restored) * step_seconds))
                if (due := sealed + math.ceil(pause / step_seconds)) >= fails_at:
                    break
                sealed = due
            history = history._replace(quiet=quiet + (fails_at - restored) * step_seconds)
            history = resumed(history, job_after(Fault.CRASH, fails_at - 1))
            futile, restarts = 0 if sealed > restored else futile + 1, restarts + 1
        assert restarts <= MAX_FUTILE_RESTARTS + 2, fails_at


async def test_a_spare_and_a_node_that_has_been_away_take_the_members_pause(monkeypatch):
    histories = [SnapshotHistory(), SnapshotHistory(2, 9.0, 1e6), SnapshotHistory(7, 0.3, 60.0)]
    votes, voted, pauses = [], asyncio.Barrier(len(histories)), []

    async def greatest(*value):
        votes.append(msgspec.msgpack.decode(msgspec.msgpack.encode(Vote(8, 0, 0, value)), type=Vote).value)
        await voted.wait()
        return max(votes)

    async def sleep(seconds):
        pauses.append(seconds)
        raise StaleEpochError

    now = [100.0]
    monkeypatch.setattr(snapshot_timing, "asyncio", SimpleNamespace(sleep=sleep))
    monkeypatch.setattr(snapshot_timing, "time", SimpleNamespace(monotonic=lambda: now[0]))
    parts = Notifier(), ControlPage.create(), SimpleNamespace(greatest=greatest), job_after(Fault.LOSS, 500, epoch=8)
    timers = [SnapshotTimer(*parts, 1, history) for history in histories]
    for timer in timers:
        timer.begin()
    await asyncio.wait_for(asyncio.gather(*(timer.run() for timer in timers)), 10)
    assert pauses == pytest.approx([6] * 3)
    now[0] += 25
    assert {timer.history for timer in timers} == {SnapshotHistory(8, 0.3, 25, 500, (60,))}
