"""Which faults count as a restart, and when the job gives its verdict."""

from phalanx_train.errors import ExitCode
from phalanx_train.protocol.records import Fault, Phase
from tests.protocol.stage import running


def test_one_fault_costs_one_restart_however_many_workers_it_takes_down():
    stage = running(max_restarts=1)
    stage.crash("b")
    stage.crash("a")
    stage.run()
    assert (stage.job.restarts.count, stage.job.cause.node) == (1, "b")
    stage.crash("a")
    stage.run()
    assert (stage.job.exit_code, stage.job.reason) == (1, "a: a worker failed; --max-restarts 1 is used up")


def test_a_crash_is_not_counted_until_every_member_has_answered_or_expired():
    stage = running(max_restarts=0)
    stage.crash("a")
    stage.run(but="b")
    assert stage.job.phase is Phase.PLAN
    stage.expire("b")
    stage.run()
    assert (stage.job.phase, stage.job.restarts.count, stage.job.cause.fault) == (Phase.RUN, 0, Fault.LOSS)


def test_a_script_without_a_state_fails_at_its_first_crash():
    stage = running()
    stage.crash("a")
    stage.run()
    assert (stage.job.phase, stage.job.exit_code) == (Phase.FAILED, ExitCode.FAILURE)


def test_a_script_with_a_state_is_restarted_until_three_crashes_in_a_row_seal_nothing():
    stage = running()
    stage.say("a", stateful=True)
    for crash in range(6):
        assert stage.job.phase is Phase.RUN
        if crash == 2:
            stage.checkpoint(5, ["ab", "ab"])
        stage.crash("a")
        stage.run()
    assert "3 failures in a row with no new checkpoint" in stage.job.reason


def test_a_node_that_has_finished_stays_a_member_until_all_have_in_one_epoch():
    stage = running(max_restarts=1)
    stage.say("a", done=1)
    stage.crash("b")
    stage.run()
    stage.say("b", done=2)
    stage.run()
    assert (stage.job.phase, stage.gang) == (Phase.RUN, "ab")
    stage.say("a", done=2)
    stage.run()
    assert stage.job.phase is Phase.SUCCEEDED
