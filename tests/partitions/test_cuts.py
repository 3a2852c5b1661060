"""A member is cut off by dropped packets, and then the network heals."""

import pytest

from tests.harness.machine import TIMEOUT
from tests.partitions.conftest import LEASE_TTL, seals_of, stays_in_epoch, succeeds
from tests.partitions.network import STORE

HANG_TIMEOUT = 4


@pytest.fixture
def job(network, etcd, make_job):
    return make_job(etcd.endpoint)


def standing_at_step_4(job, network, names="abc", **flags):
    """`a`, which seals, and `b` have a rank each, and `c` is a spare. Step 3 is sealed."""
    hold = job.points.hold("step", epoch=1, step=4)
    job.configure("count.py", 9, nnodes=2, snapshot_every=1, lease_ttl=LEASE_TTL, **flags)
    for rank, name in enumerate(names):
        network.start(job, name, f"--node-rank={rank}")
    hold.reached(2)
    job.sealed(3)
    job.until(lambda view: len(view.live) == len(names), "every node to join")
    return hold


def comes_back_as_a_spare(job, name, old_worker):
    job.until(lambda view: job.named(name) in view.live and view.live[job.named(name)].stopped == 1, "its return")
    assert old_worker.pid not in [process.pid for process in job.processes()]
    stays_in_epoch([job], 2, LEASE_TTL)


@pytest.mark.parametrize("victim", ["b", pytest.param("a", marks=pytest.mark.campaign)])
def test_a_member_cut_off_from_everything_is_replaced_and_comes_back_as_a_spare(job, network, victim):
    resumed = job.points.hold("step", epoch=2, step=6)
    hold = standing_at_step_4(job, network)
    network.cut(victim, STORE, *set("abc") - {victim})
    hold.release()
    resumed.reached(2)
    network.heal()
    comes_back_as_a_spare(job, victim, *job.points.seen("start", node=victim))
    resumed.release()

    succeeds(job, epoch=2)
    assert {(point.node, point.step) for point in job.points.seen("restored", epoch=2)} == {
        (name, 3) for name in set("abc") - {victim}
    }


@pytest.mark.slow
def test_a_sealer_cut_off_from_the_store_alone_is_replaced_and_its_late_seal_is_refused(job, network):
    ahead, resumed = job.points.hold("step", epoch=1, step=7), job.points.hold("step", epoch=2, step=6)
    hold = standing_at_step_4(job, network)
    network.cut("a", STORE)
    hold.release()
    resumed.reached(2)
    assert job.points.seen("step", epoch=1, step=5), "step 4 was copied everywhere, so `a` has been trying to seal it"
    network.heal()
    comes_back_as_a_spare(job, "a", *job.points.seen("start", node="a"))
    ahead.release()
    resumed.release()

    succeeds(job, epoch=2)
    assert [checkpoint.step for checkpoint in seals_of(job) if checkpoint.epoch == 1] == [1, 2, 3]


@pytest.mark.slow
def test_a_member_cut_off_from_its_peers_alone_is_a_hang_and_the_next_epoch_forms_once_it_heals(job, network):
    hold = standing_at_step_4(job, network, "ab", hang_timeout=HANG_TIMEOUT)
    network.cut("b", "a")
    hold.release()
    job.points.wait("start", 2, epoch=2)
    assert "no rank is behind the others" in job.view().job.cause.detail
    stays_in_epoch([job], 2, LEASE_TTL)
    assert not job.points.seen("formed", epoch=2)
    network.heal()

    succeeds(job, epoch=2, restarts=1)
    assert [point.step for point in job.points.seen("restored", epoch=2)] == [3, 3]


@pytest.mark.campaign
def test_a_cut_between_peers_that_heals_within_the_hang_timeout_costs_no_epoch(job, network):
    hold = standing_at_step_4(job, network)
    network.cut("b", "a", "c")
    hold.release()
    stays_in_epoch([job], 1, 2 * LEASE_TTL)
    assert not job.points.seen("step", step=5) and seals_of(job)[-1].step == 3
    network.heal()

    succeeds(job, epoch=1)


@pytest.mark.campaign
def test_hangs_from_a_cut_that_never_heals_do_not_make_epochs_for_ever(job, network):
    hold = standing_at_step_4(job, network, "ab", hang_timeout=HANG_TIMEOUT)
    network.cut("b", "a")
    hold.release()

    (verdict,) = {node.exit_code(4 * TIMEOUT) for node in job.nodes}
    view = job.view()
    assert view.job.exit_code == verdict and view.job.phase.final and view.job.epoch <= 5
    assert seals_of(job)


@pytest.mark.campaign
def test_a_cut_between_peers_that_never_heals_ends_a_job_with_no_spare_and_says_so(job, network):
    hold = standing_at_step_4(job, network, "ab", rdzv_conf="join_timeout=25")
    network.cut("b", "a")
    hold.release()

    for node in job.nodes:
        assert node.exit_code() == 75
        assert "cannot reach" in node.says("the job failed in RRP epoch 1")
    assert seals_of(job)[-1].step == 3
