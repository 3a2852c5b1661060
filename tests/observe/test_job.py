"""Real jobs, seen through status, the event log, metrics and the report."""

import json
import os
import shutil
import socket
import time

import psutil
import pytest

from tests.harness.machine import eventually, free_port
from tests.observe.looks import HOSTILE, Page, json_lines, phalanx, scrape, status, watch

SLOW = 1.5  # seconds


def test_a_run_that_loses_its_first_member_is_seen_alike_everywhere(make_job, etcd):
    job, ports = make_job(etcd.endpoint), [free_port(), free_port()]
    log = job.folder / "events.jsonl"
    kept_step, lost_step, fatal_step = (job.points.hold("step", epoch=1, step=step) for step in (2, 6, 8))
    last_step = job.points.hold("step", epoch=2, step=9)
    job.configure("count.py", 9, nnodes=2, snapshot_every=4, events_file=log)
    a = job.start("a", "--node-rank=0", "--topology-path=pod/r1")
    b = job.start("b", "--node-rank=1", "--topology-path=pod/r2", f"--metrics-port={ports[0]}")
    spare = job.start(HOSTILE, "--node-rank=9", "--topology-path=pod/r1", f"--metrics-port={ports[1]}")
    spare_name = job.named(HOSTILE)
    kept_step.reached(2)
    watcher = watch(job, "--json")
    time.sleep(SLOW)
    kept_step.release()
    lost_step.reached(2)
    time.sleep(SLOW)
    lost_step.release()
    fatal_step.reached(2)

    def step_at(step, epoch):
        return job.points.seen("step", rank=0, epoch=epoch, step=step)[0].time

    def latest():
        return (json_lines(watcher.log) or [{}])[-1].get("effective") or {"kept": 0}

    began = job.points.seen("restored", rank=0, epoch=1)[0].time
    eventually(lambda: (latest()["kept"] or 0) > step_at(8, 1) - began - 0.5, "a tally with the steps to be lost")
    job.warm(spare)
    assert scrape(ports[1])["phalanx_ranks",] == 0
    a.kill()
    last_step.reached(2)

    truth = step_at(5, 1) - began + step_at(9, 2) - job.points.seen("restored", rank=0, epoch=2)[0].time
    eventually(lambda: scrape(ports[1]).get(("phalanx_sealed_step",)) == 8, "the new first member's tally")
    first, other = scrape(ports[1]), scrape(ports[0])
    assert first["phalanx_effective_seconds",] == pytest.approx(truth, abs=0.7)
    assert first["phalanx_elapsed_seconds",] > step_at(5, 2) - began - 0.5
    assert ("phalanx_info", spare_name, job.id) in {key[:3] for key in first}
    assert ("phalanx_effective_seconds",) not in other
    assert [other[f"phalanx_{name}",] for name in ("epoch", "step", "ranks", "lost_steps_total")] == [2, 8, 1, 3]
    assert other["phalanx_recoveries_total", "loss"] == other["phalanx_phase", "Run"] == 1
    assert {c.laddr.ip for c in b.agent.net_connections() if c.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    job.until(lambda view: job.named("a") not in view.agents, "the dead node's lease to expire")
    tree = [" ".join(line.split()) for line in status(job, PYTHONIOENCODING="utf-8").stdout.splitlines()[-5:]]
    assert tree == [
        "pod (2 members)",
        "├─ r1 (1 member)",
        f"│ └─ {spare_name} member 0 live yes 127.0.0.1",
        "└─ r2 (1 member)",
        f"└─ {job.named('b')} member 1 live yes 127.0.0.1",
    ]

    last_step.release()
    assert [node.exit_code() for node in (b, spare, watcher)] == [0, 0, 0]
    watched = json_lines(watcher.log)
    assert [*dict.fromkeys((seen["phase"], seen["epoch"]) for seen in watched)][-2:] == [("Run", 2), ("Succeeded", 2)]
    final = json.loads(status(job, "--json").stdout)["effective"]
    assert final["kept"] > first["phalanx_effective_seconds",] and final["elapsed"] - final["kept"] > SLOW

    events = json_lines(log.read_text())
    of_spare = [event for event in events if event["node"] == spare_name]
    assert [event["role"] for event in of_spare if event["event"] == "role"][-2:] == ["spare", "member"]
    assert [of_spare[0]["event"], of_spare[-1]["event"]] == ["start", "exit"]
    assert job.view().job.key not in log.read_text()
    (run,) = json.loads(phalanx("report", job.folder, "--json").stdout)["runs"]
    (recovery,) = run["recoveries"]
    assert (recovery["cause"]["node"], recovery["step"], recovery["lost"]) == (job.named("a"), 4, 3)
    assert list(recovery["phases"]) == ["stop", "plan", "start", "restore", "first step"]
    assert {node["node"]: node["roles"][-1]["state"] for node in run["nodes"]} == {
        job.named("a"): "lost",
        job.named("b"): "member",
        spare_name: "member",
    }
    assert (run["verdict"], run["sealed_step"]) == ("Succeeded", 8)
    assert run["effective"]["share"] == pytest.approx(final["share"], abs=0.001)
    assert phalanx("report", log, "-o", job.folder / "run.html").returncode == 0
    page = Page((job.folder / "run.html").read_text())
    page.assert_inert()
    assert spare_name in page.text and "from step 4, 3 steps lost" in page.text


def test_without_a_state_status_says_so_and_a_watch_ends_with_the_store(job):
    hold = job.points.hold("formed")
    job.configure("plain.py", events_file=(log := job.folder / "events.jsonl"))
    host = job.start("a", "--node-id=rack/a")
    hold.reached()
    watcher = watch(job)
    eventually(lambda: "unknown, as the script has made no State; workers ran for" in watcher.log, "the tally")
    host.kill()
    assert watcher.exit_code() == 75
    assert watcher.lines("error: the store has gone before the job's verdict")
    assert "Run" in [event.get("phase") for event in json_lines(log.read_text())]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_costs_one_warning_and_not_the_job(job):
    job.configure(shutil.which("true"), no_python=True, events_file="/dev/full")
    node = job.start("a")
    assert node.exit_code() == 0
    assert len(node.lines("cannot write events to /dev/full: No space left on device; the job goes on")) == 1


def test_what_cannot_work_is_refused_and_an_error_before_joining_is_logged(job):
    job.configure("count.py", 1, no_warm_start=True)
    log = job.folder / "events.jsonl"
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        for flag, problem in {
            f"--metrics-port={port}": f"--metrics-port {port}: cannot listen there: Address already in use",
            "--metrics-port=high": "--metrics-port must be PORT or HOST:PORT",
            f"--events-file={job.folder}/no/such": "/no/such: No such file or directory",
        }.items():
            node = job.start("a", flag)
            assert node.exit_code() == 2 and node.lines(problem)
    alone = job.start("a", f"--events-file={log}", "--rdzv-conf=is_host=0,read_timeout=0.1")
    assert alone.exit_code() == 75
    start, *_, error, end = json_lines(log.read_text())
    assert (start["event"], error["level"], end["exit_code"]) == ("start", "error", 75)
    assert alone.lines(error["message"])
