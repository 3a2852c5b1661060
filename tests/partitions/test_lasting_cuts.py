"""A member still reaches the store, but its links to its peers never work again."""

import pytest

from tests.harness.machine import TIMEOUT
from tests.partitions.conftest import succeeds
from tests.partitions.test_cuts import standing_at_step_4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "others"),
    [("a", "bc"), pytest.param("b", "a", marks=pytest.mark.campaign)],
    ids=["the first member from all", "one link"],
)
def test_the_spare_takes_the_place_of_a_member_that_stays_cut_off(network, etcd, make_job, victim, others):
    job = make_job(etcd.endpoint)
    resumed = job.points.hold("step", epoch=2, step=6)
    hold = standing_at_step_4(job, network, max_restarts=0)
    network.cut(victim, *others)
    hold.release()
    restored = job.points.wait("restored", 2, timeout=2 * TIMEOUT, epoch=2)
    assert {(point.node, point.step) for point in restored} == {(name, 3) for name in set("abc") - {victim}}
    resumed.reached(2)
    record = job.view().job
    assert record.unreachable == {job.named(victim)}
    assert record.cause.detail == f"the node is unreachable (no link to {', '.join(map(job.named, others))})"
    if len(others) == 1:
        network.heal()
        job.until(lambda view: not view.job.barred, "the node to be a spare that the job can use")
    resumed.release()

    succeeds(job, epoch=2)
