import os
import time

import pytest

from phalanx_train.protocol.keys import Keys
from phalanx_train.protocol.records import Job, Seal, decode
from tests.harness.history import changes_of
from tests.partitions.network import Network

LEASE_TTL = 3


@pytest.fixture
def network(etcd):
    with Network() as made:
        try:
            made.build("abc", etcd.ports[0])
        except PermissionError:
            (pytest.fail if os.environ.get("CI") else pytest.skip)("making network namespaces needs root")
        yield made


def stays_in_epoch(jobs, epoch, seconds):
    """That nothing happens has no event to wait on."""
    time.sleep(seconds)
    for job in jobs:
        record = job.view().job
        assert (record.epoch, record.phase.active) == (epoch, True), record.cause


def seals_of(job):
    """Each checkpoint that etcd's history has a seal for, having checked that its epoch was running then."""
    keys, record, sealed = Keys(job.id), None, []
    for change in changes_of([job]):
        if change.key == keys.job:
            record = decode(change.key, change.value, Job)
        elif keys.seals.holds(change.key) and change.value:
            sealed.append(decode(change.key, change.value, Seal).checkpoint)
            assert record.phase.active and record.epoch == sealed[-1].epoch, f"{sealed[-1]} in epoch {record.epoch}"
    return sealed


def succeeds(job, epoch, restarts=0):
    """count.py's own check has passed on every rank, in this epoch."""
    assert [node.exit_code() for node in job.nodes] == [0] * len(job.nodes)
    record = job.view().job
    assert (record.epoch, record.restarts.count) == (epoch, restarts), record.cause
    assert sorted((point.epoch, point.rank) for point in job.points.seen("finished")) == [(epoch, 0), (epoch, 1)]
    assert seals_of(job)[-1].epoch == epoch
