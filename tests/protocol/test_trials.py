"""`phalanx restart`, and the trial of the new code."""

import pytest

from phalanx_train.errors import ExitCode
from phalanx_train.protocol import orders
from phalanx_train.protocol.lifecycle import can_propose
from phalanx_train.protocol.records import Cause, Checkpoint, Failure, Fault, Phase, Stall
from phalanx_train.protocol.trials import is_held
from phalanx_train.protocol.view import TRIAL_TTLS
from tests.protocol.stage import running

HELD = "the new code has failed, and the job holds step 8 for another `phalanx restart`"


def bid(stage, *steps):
    for node, step in zip(stage.gang, steps, strict=True):
        stage.say(node, bid=Checkpoint(stage.job.epoch, step))
    stage.run()


def on_trial(nodes="abc", **spec):
    stage = running(nodes, **spec)
    assert stage.order(orders.restart)
    bid(stage, 8, 7)
    assert (stage.job.phase, stage.job.move.step, stage.job.generation) == (Phase.RUN, 8, 0)
    stage.checkpoint(8, ["ab", "ab"])
    stage.hand_over()
    job = stage.job
    assert (job.epoch, job.generation, job.on_trial, job.restore.step, stage.gang) == (2, 1, True, 8, "ab")
    return stage


def held(nodes="abc", **spec):
    stage = on_trial(nodes, **spec)
    crash(stage)
    stage.run()
    assert is_held(stage.job)
    return stage


def crash(stage):
    stage.crash("b", Failure(1, 1, 0.0))


def refuse(stage):
    stage.say("b", cause=Cause(Fault.REFUSAL, stage.job.epoch, "b", "refused"))


def hang(stage):
    for node, step in zip("ab", (9, 8), strict=True):
        stage.say(node, stall=Stall(stage.job.epoch, ((step, 0),)))


@pytest.mark.parametrize("fail", [crash, refuse, hang])
def test_new_code_may_fail_any_number_of_times_at_no_cost(fail):
    stage = on_trial(max_restarts=0)
    for generation in range(1, 6):
        assert (stage.job.phase, stage.job.generation, stage.job.restore.step) == (Phase.RUN, generation, 8)
        fail(stage)
        stage.run()
        assert (stage.job.phase, stage.job.reason, stage.job.cause.node) == (Phase.WAITING, HELD, "b")
        stage.wait(stage.spec.join_timeout - 1)
        assert stage.run() is None and stage.order(orders.restart)
        stage.run()
    assert (stage.job.restarts.count, stage.job.strikes, stage.job.barred, stage.gang) == (0, (), (), "ab")


@pytest.mark.parametrize("is_seen_in_time", [True, False])
def test_code_that_has_sealed_is_restarted_like_any_other(is_seen_in_time):
    stage = on_trial()
    stage.checkpoint(9, ["ab", "ab"])
    if is_seen_in_time:
        stage.run()
        assert not stage.job.on_trial
    crash(stage)
    stage.run()
    job = stage.job
    assert (job.phase, job.restore.step, job.restarts.count, job.generation) == (Phase.RUN, 9, 1, 1)


def test_time_alone_does_not_end_the_trial_of_code_with_a_state():
    stage = on_trial()
    stage.wait(10_000)
    assert stage.run() is None and stage.job.on_trial


def test_a_job_that_nobody_mends_fails_by_the_scripts_fault():
    stage = held()
    assert stage.view.next_alarm() <= stage.spec.join_timeout
    stage.wait(stage.spec.join_timeout)
    stage.run()
    assert (stage.job.phase, stage.job.exit_code) == (Phase.FAILED, ExitCode.FAILURE)
    assert stage.job.reason == f"gave up waiting after 600 s: {HELD} (after b: a worker failed)"


def test_a_held_job_stops_at_its_checkpoint_and_takes_no_restart_then():
    stage = held(cold_every=600)
    assert stage.order(orders.stop) and not stage.order(orders.restart)
    stage.run()
    assert (stage.job.phase, stage.job.reason) == (Phase.STOPPED, "stopped by phalanx stop at step 8")


def test_a_lost_node_does_not_start_the_failed_code_again():
    stage = held()
    stage.kill("a")
    stage.run()
    assert (stage.job.epoch, stage.job.reason, stage.job.cause.fault) == (2, HELD, Fault.CRASH)
    stage.kill("c")
    stage.run()
    assert stage.job.reason == HELD + "; no spare can replace a"
    stage.join("d")
    assert stage.order(orders.restart)
    stage.run()
    assert (stage.job.phase, stage.gang, stage.job.generation, stage.job.restore.step) == (Phase.RUN, "db", 2, 8)


def test_a_held_job_does_not_wait_for_a_checkpoint_that_is_lost():
    stage = held()
    stage.kill("a")
    stage.kill("b")
    stage.run()
    assert stage.job.exit_code is ExitCode.INFRASTRUCTURE and "the checkpoint is lost" in stage.job.reason


def test_a_node_that_is_lost_during_the_trial_is_not_the_codes_fault():
    stage = on_trial()
    crash(stage)
    stage.kill("a")
    stage.run()
    assert (stage.job.phase, stage.gang, stage.job.generation, stage.job.on_trial) == (Phase.RUN, "cb", 1, True)


def test_the_old_code_may_crash_before_the_step_of_the_restart():
    stage = running(max_restarts=0)
    stage.checkpoint(5, ["ab", "ab"])
    assert stage.order(orders.restart) and stage.order(orders.restart)
    crash(stage)
    stage.run()
    assert (stage.job.phase, stage.job.generation, stage.job.restore.step) == (Phase.RUN, 1, 5)


@pytest.mark.parametrize(("bids", "generation"), [((1, 1), 2), ((9, 1), 2), ((10, 1), 1)])
def test_a_restart_waits_for_a_step_only_if_the_epoch_has_committed_one(bids, generation):
    stage = on_trial()
    assert stage.order(orders.restart)
    bid(stage, *bids)
    assert (stage.job.phase, stage.job.generation) == (Phase.RUN, generation)


def test_a_restart_waits_for_a_step_that_has_been_named():
    stage = running()
    assert stage.order(orders.drain, "b")
    stage.run()
    bid(stage, 1, 1)
    assert stage.order(orders.restart) and stage.run() is None and stage.job.epoch == 1


def test_now_waits_for_no_step():
    stage = running()
    stage.checkpoint(5, ["ab", "ab"])
    assert stage.order(orders.restart, True)
    stage.run()
    assert (stage.job.generation, stage.job.restore.step, stage.job.cause.fault) == (1, 5, Fault.MOVE)


def test_a_restart_shares_the_step_of_a_drain_and_gives_way_to_a_stop():
    stage = running(cold_every=600)
    assert stage.order(orders.drain, "b")
    stage.run()
    bid(stage, 8, 8)
    assert stage.order(orders.restart) and stage.job.move.step == 8
    stage.checkpoint(8, ["ab", "ab"])
    stage.hand_over()
    assert (stage.gang, stage.job.generation) == ("ac", 1)
    assert stage.order(orders.restart) and stage.order(orders.stop)
    stage.hand_over()
    assert (stage.job.phase, stage.job.generation) == (Phase.STOPPED, 1)


@pytest.mark.parametrize(("ttls", "phase"), [(TRIAL_TTLS - 1, Phase.WAITING), (TRIAL_TTLS, Phase.FAILED)])
def test_without_a_state_the_trial_lasts_for_a_while(ttls, phase):
    stage = running()
    stage.wait(1000)
    assert stage.order(orders.restart)
    stage.hand_over()
    stage.wait(ttls * stage.spec.lease_ttl)
    stage.run()
    assert stage.view.next_alarm() == (1030 if stage.job.on_trial else float("inf"))
    crash(stage)
    stage.run()
    assert stage.job.phase is phase


def test_a_refusal_explains_the_crashes_around_it():
    stage = on_trial()
    stage.crash("a", Failure(0, 1, 0.0))
    refuse(stage)
    stage.run()
    assert stage.job.cause.detail == "refused"
    assert can_propose(stage.agents["a"].cause, Fault.REFUSAL, 2)
    assert not can_propose(stage.agents["b"].cause, Fault.REFUSAL, 2)
