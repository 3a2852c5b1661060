"""An etcd that is away, and a machine that is busy, are no reason to restart."""

import contextlib
import os
import subprocess
import time

import pytest

from tests.harness.etcd import Etcd
from tests.partitions.conftest import LEASE_TTL, stays_in_epoch, succeeds

OUTAGE = 20
MEMBERS = range(3)


@pytest.mark.slow
def test_twenty_seconds_with_all_of_etcd_frozen_or_stopped_cost_no_restart(etcd_of_three, stopped, make_job):
    frozen = etcd_of_three
    jobs = [make_job(cluster.endpoint) for cluster in (frozen, stopped)]
    before, during = ([job.points.hold("step", step=step) for job in jobs] for step in (4, 12))
    for job in jobs:
        job.configure("count.py", 16, nnodes=2, snapshot_every=1, no_warm_start=True, lease_ttl=LEASE_TTL)
        job.gang("ab")
    for job, hold in zip(jobs, before, strict=True):
        hold.reached(2)
        job.sealed(3)

    frozen.freeze(*MEMBERS)
    for member in MEMBERS:
        stopped.kill(member)
    ends_at = time.monotonic() + OUTAGE
    for hold in before:
        hold.release()
    for hold in during:
        hold.reached(2)
    time.sleep(max(ends_at - time.monotonic(), 0))
    frozen.thaw(*MEMBERS)
    for member in MEMBERS:
        stopped.start(member)

    for job in jobs:
        for node in job.nodes:
            node.says("etcd answers again")
        job.sealed(4)
    stays_in_epoch(jobs, 1, LEASE_TTL + 1)  # engines wait that long before they act on a lease that has gone
    for hold in during:
        hold.release()
    for job in jobs:
        succeeds(job, epoch=1)


@pytest.fixture
def stopped(tmp_path):
    (tmp_path / "stopped").mkdir()
    with Etcd(tmp_path / "stopped", len(MEMBERS)) as cluster:
        yield cluster


@pytest.mark.campaign
def test_a_minute_with_every_core_saturated_costs_no_restart(etcd, make_job):
    jobs = [make_job(), make_job(etcd.endpoint)]
    for job in jobs:
        job.configure("count.py", 10**6, nnodes=2, no_warm_start=True)
        job.gang("ab", spares="c")
    before = [job.sealed(1).seals[0].checkpoint for job in jobs]
    with contextlib.ExitStack() as stack:
        for _ in range(2 * len(os.sched_getaffinity(0))):
            stack.callback(stack.enter_context(subprocess.Popen(["sh", "-c", "while :; do :; done"])).kill)
        stays_in_epoch(jobs, 1, 60)

    for job, checkpoint in zip(jobs, before, strict=True):
        view = job.view()
        assert view.seals[0].checkpoint > checkpoint and len(view.live) == 3
