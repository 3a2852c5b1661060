"""What the recovery line and `phalanx report` say of the workers that stayed, and when the decorator is suggested."""

import json
import time
from dataclasses import replace

import pytest

from phalanx_launcher.cli.main import run_operator
from phalanx_launcher.observe.events import WorkerStart
from phalanx_launcher.observe.recovery_log import Timing
from tests.observe.histories import history
from tests.observe.looks import HOSTILE, Page


def logs(fate, nodes=2, missing=0):
    """A run with one recovery, on nodes of eight ranks. `fate` gives a rank's origin and reason."""
    events = [json.loads(line) for line in history(recoveries=1)]
    for event in events:
        if event["event"] == "epoch":
            event["world_size"] = 8 * nodes
    recovery = next(event for event in events if event["event"] == "recovery")
    for node in range(nodes - missing):
        ranks = range(8 * node, 8 * node + 8)
        workers = [dict(zip(("rank", "origin", "why"), (rank, *fate(rank)), strict=False)) for rank in ranks]
        events.append(recovery | {"node": f"n{node}", "agent": f"n{node}", "workers": workers})
    return [json.dumps(event) for event in events]


@pytest.fixture
def report(tmp_path, capsys):
    def report(lines):
        """The page, and the recovery as JSON."""
        (log := tmp_path / "events.jsonl").write_text("\n".join(lines))
        assert run_operator(["report", str(log), "--json"]) == 0
        (recovery,) = json.loads(capsys.readouterr().out)["runs"][0]["recoveries"]
        assert run_operator(["report", str(log), "-o", str(tmp_path / "page.html")]) == 0
        capsys.readouterr()
        return Page((tmp_path / "page.html").read_text()), recovery

    return report


def test_every_members_workers_are_gathered_in_any_order_and_reasons_stay_text(report):
    why = f"the function left the thread {HOSTILE}</p><script>\x1b running"
    lines = logs(lambda rank: ("standby", why) if rank in (3, 7, 8, 9) else ("survivor",))
    page, recovery = report(lines)
    page.assert_inert()
    assert "12 of 16 workers stayed" in page.text and "say nothing" not in page.text
    assert "ranks 3, 7-9 came from a standby, since " + why.replace("\x1b", "\\x1b") in page.text
    assert recovery["workers"] == [
        {"origin": "survivor", "why": "", "ranks": [[0, 2], [4, 6], [10, 15]]},
        {"origin": "standby", "why": why, "ranks": [[3, 3], [7, 9]]},
    ]
    assert report([*reversed(lines), *lines])[1] == recovery


def test_thousands_of_ranks_take_a_few_lines(report):
    def fate(rank):
        return {0: ("new", "it hung"), 1: ("new", f"it left the process {rank}")}.get(rank % 8, ("survivor",))

    page, recovery = report(logs(fate, nodes=1002, missing=2))
    assert "6,000 of 8,000 workers stayed; these logs say nothing of 16 more" in page.text
    assert "ranks 0, 8, 16, 24, 32, 40, 48, 56 and 992 more started anew, since it hung" in page.text
    assert page.text.count("it left the process") == 4 and "has the reasons of 996 more" in page.text
    assert len(recovery["workers"]) == 1002


def test_a_log_without_the_field_says_nothing_of_workers(report):
    page, recovery = report(history(recoveries=1))
    assert recovery["workers"] == [] and "stayed" not in page.text


def test_the_decorator_is_suggested_only_where_it_would_help():
    slow = Timing(None, True, 10.0, {"stop": 1.0, "start": 8.0, "restore": 1.0}, step=4, lost=0)
    assert "set-up took 8.0 s" in slow.advice and "@phalanx.recoverable" in slow.advice
    assert replace(slow, step=0).advice
    for change in (
        {"workers": (WorkerStart(0, "new"),)},  # it has the decorator
        {"step": None},  # it has no State
        {"complete": False},
        {"seconds": 17.0},
        {"seconds": 2.5, "phases": {"start": 2.4}},
    ):
        assert not replace(slow, **change).advice


@pytest.mark.slow
def test_a_job_with_a_slow_set_up_is_told_of_the_decorator_once(job):
    set_ups = [job.points.hold("start", epoch=epoch, rank=0) for epoch in (2, 3)]
    faults = [job.points.hold("step", epoch=epoch, step=3 * epoch, rank=1) for epoch in (1, 2)]
    job.configure("count.py", 8, nnodes=2, snapshot_every=1, max_restarts=5)
    nodes = job.gang("ab")
    for fault, set_up in zip(faults, set_ups, strict=True):
        job.kill_worker(fault)
        began = time.monotonic()
        set_up.reached()
        time.sleep(4 + time.monotonic() - began)  # the set-up's work: most of the recovery, however busy the machine
        set_up.release()
    assert [node.exit_code() for node in nodes] == [0, 0]
    assert [len(node.lines("recovered in")) for node in nodes] == [2, 2]
    assert [len(node.lines("@phalanx.recoverable")) for node in nodes] == [1, 0]
