"""The watchdog's search for stopped workers."""

import asyncio
from unittest import mock

from phalanx_launcher.agent import watchdog
from tests.harness.machine import TIMEOUT


def test_a_worker_that_trains_between_its_stops_is_not_taken_for_a_frozen_one(monkeypatch):
    """A node that is suspended again and again polls as it wakes, before its workers have been continued."""
    counters, polls = mock.Mock(pid=1), []

    def is_stopped(_):
        polls.append(None)
        counters.progress = min(len(polls), 10)
        return True

    monkeypatch.setattr(watchdog, "is_stopped", is_stopped)
    job, page, reporter = mock.Mock(ranks=lambda _: range(1)), mock.Mock(counters=lambda _: counters), mock.Mock()
    watching = watchdog.HangWatchdog(
        mock.Mock(), reporter, mock.Mock(), job, page, mock.Mock(exits={}, pids=[1]), lambda: True, True
    )
    asyncio.run(asyncio.wait_for(watching._find_stopped(0), TIMEOUT))
    assert len(polls) == 12
    assert reporter.blame.call_args.args[1] == "rank 0 is stopped, as by SIGSTOP"
