"""A job that is told to stop."""

import msgspec
import pytest

from phalanx_train.errors import ExitCode
from phalanx_train.protocol import orders
from phalanx_train.protocol.records import AgentRecord, Checkpoint, Job, Move, Phase, decode, encode
from phalanx_train.protocol.view import NOTICE_WINDOW
from tests.protocol.stage import Stage, running

COLD = {"cold_every": 600}


def by_order(stage):
    assert stage.order(orders.stop)


def by_ctrl_c(stage):
    stage.say("b", stopping="SIGINT")


def by_sigterm_to_all(stage):
    for node in "bac":
        stage.say(node, leaving="SIGTERM")
        stage.wait(0.1)


def bid(stage, step):
    for node in stage.gang:
        stage.say(node, bid=Checkpoint(stage.job.epoch, step))
    stage.run()


@pytest.mark.parametrize(
    ("tell", "replenished", "exit_code", "reason"),
    [
        (by_order, False, 1, "stopped by phalanx stop at step 8"),
        (by_order, True, 1, "stopped by phalanx stop at step 8"),
        (by_ctrl_c, False, 1, "stopped by SIGINT to b at step 8"),
        (by_sigterm_to_all, False, 1, "stopped by SIGTERM to b at step 8"),
        (by_sigterm_to_all, True, 75, "stopped by SIGTERM to b at step 8"),
    ],
)
def test_a_stop_waits_for_the_seal_of_the_step_that_it_names(tell, replenished, exit_code, reason):
    stage = running(replenished=replenished, **COLD)
    tell(stage)
    stage.run()
    bid(stage, 8)
    assert (stage.job.phase, stage.job.move.step) == (Phase.RUN, 8)
    stage.checkpoint(8, ["ab", "ab"])
    stage.hand_over()
    assert (stage.job.phase, stage.job.epoch) == (Phase.STOPPED, 1)
    assert (stage.job.exit_code, stage.job.reason) == (exit_code, reason)


@pytest.mark.parametrize("tell", [by_order, by_ctrl_c, by_sigterm_to_all])
def test_without_a_cold_tier_no_step_is_waited_for(tell):
    stage = running()
    tell(stage)
    stage.run()
    assert (stage.job.phase, stage.job.exit_code) == (Phase.STOPPED, ExitCode.FAILURE)


@pytest.mark.parametrize(
    "fault",
    [lambda stage: stage.crash("b"), lambda stage: stage.kill("b"), lambda stage: [stage.say(n, done=1) for n in "ab"]],
    ids=["crash", "loss", "exit 0"],
)
def test_whatever_ends_the_epoch_the_job_stops_at_its_last_seal(fault):
    stage = running(**COLD)
    stage.checkpoint(5, ["ab", "ab"])
    by_order(stage)
    fault(stage)
    stage.run()
    assert (stage.job.phase, stage.job.epoch, stage.job.restarts.count) == (Phase.STOPPED, 1, 0)
    assert stage.job.reason == "stopped by phalanx stop at step 5"


def test_a_later_signal_turns_a_move_into_a_stop_at_the_same_step():
    stage = running(**COLD)
    stage.say("b", leaving="SIGTERM")
    stage.wait(NOTICE_WINDOW)
    stage.run()
    bid(stage, 8)
    stage.say("a", leaving="SIGTERM")
    stage.run()
    assert (stage.job.phase, stage.job.move.step, stage.job.stop) == (Phase.RUN, 8, "SIGTERM")


def test_a_second_order_changes_nothing():
    stage = running(**COLD)
    by_ctrl_c(stage)
    stage.run()
    before = stage.job
    by_order(stage)
    assert stage.job == before


def test_a_verdict_that_names_a_step_does_not_land_behind_a_later_seal():
    stage = running(**COLD)
    earlier = stage.checkpoint(5, ["ab", "ab"])
    by_order(stage)
    stage.crash("b")
    stale = stage.decide()
    stage.checkpoint(6, ["ab", "ab"], earlier)
    assert not stage.store.transact(stale.txn)
    stage.run()
    assert stage.job.reason.endswith("at step 6")


def test_a_job_that_still_waits_for_its_nodes_can_be_stopped():
    stage = Stage("a", **COLD)
    by_order(stage)
    stage.run()
    assert stage.job.reason == "stopped by phalanx stop before it had a new step to save"


def test_records_from_before_there_were_stops_still_open():
    stage = running()
    job, agent = msgspec.json.decode(encode(stage.job)), msgspec.json.decode(encode(stage.agents["a"]))
    job["move"] = {"node": "b", "detail": "the node is drained", "tighten": False, "step": 8}
    del agent["stopping"]
    opened = decode("job", msgspec.json.encode(job), Job)
    assert (opened.move, opened.stop) == (Move("b", "the node is drained", step=8), "")
    assert decode("agent", msgspec.json.encode(agent), AgentRecord) == stage.agents["a"]
