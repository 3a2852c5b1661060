"""Which node is blamed for failures that keep coming."""

from phalanx_train.protocol import orders
from phalanx_train.protocol.quarantine import FORGOTTEN_AFTER
from phalanx_train.protocol.records import Failure, Phase
from tests.protocol.stage import running


def fail(stage, nodes, echo=False):
    """One failure on each, with a seal before it, so that none is futile."""
    for node in nodes:
        stage.checkpoint(stage.job.epoch, [stage.gang] * 2)
        stage.crash(node, Failure(0, 1, 0.0, echo))
        stage.run()


def barred(stage):
    return "".join(concern.node for concern in stage.job.barred)


def test_the_third_failure_quarantines_a_node_and_the_job_leaves_it_in_the_same_epoch():
    stage = running(max_restarts=9)
    fail(stage, "bab")
    assert stage.gang == "ab"
    fail(stage, "b")
    assert (stage.gang, stage.job.epoch) == ("ac", 5)
    assert str(stage.job.barred[0]) == "b is quarantined (3 failures, the last: a worker failed)"


def test_failures_that_fall_evenly_on_the_gang_quarantine_nobody():
    stage = running(max_restarts=99)
    fail(stage, "bbaa" * 4)
    assert (barred(stage), stage.gang) == ("", "ab")


def test_an_echo_is_no_strike_and_an_hour_without_a_failure_clears_the_record():
    stage = running(max_restarts=9)
    fail(stage, "bb")
    fail(stage, "b", echo=True)
    stage.wait(FORGOTTEN_AFTER)
    fail(stage, "bb")
    assert not barred(stage)


def test_one_failure_is_one_strike_however_long_the_job_waits():
    stage = running("ab")
    stage.kill("b")
    for node in "xyz":  # each changes the reason for waiting
        stage.join(node)
        stage.say(node, suspect="XID 79")
        stage.run()
    assert (stage.job.phase, len(stage.job.strikes), barred(stage)) == (Phase.WAITING, 1, "")


def test_the_last_try_of_a_job_that_seals_nothing_is_on_another_node():
    stage = running()
    stage.say("a", stateful=True)
    for gang in ("ab", "ac"):
        stage.crash("b", Failure(1, 1, 0.0))
        stage.run()
        assert (stage.job.phase, stage.gang) == (Phase.RUN, gang)


def test_failures_that_follow_the_ranks_clear_the_node_that_had_them():
    stage = running("abcd", max_restarts=9)
    fail(stage, "bbbcc")
    assert barred(stage) == "b"
    fail(stage, "c")
    assert (barred(stage), stage.gang) == ("", "ac")


def test_a_quarantined_node_is_kept_without_a_spare_and_left_when_one_comes():
    stage = running("ab", max_restarts=9)
    fail(stage, "bbb")
    assert (stage.job.phase, stage.gang, barred(stage)) == (Phase.RUN, "ab", "b")
    stage.join("c")
    stage.hand_over()
    assert stage.gang == "ac"


def test_a_quarantined_node_is_the_last_resort():
    stage = running("abcd", max_restarts=9)
    fail(stage, "bbb")
    for node, gang in (("c", "ad"), ("d", "ab")):
        stage.kill(node)
        stage.run()
        assert (stage.job.phase, stage.gang) == (Phase.RUN, gang)


def test_a_pardoned_node_starts_with_a_clean_record():
    stage = running("ab", max_restarts=9)
    fail(stage, "bbbbb")
    stage.order(orders.pardon, "b")
    fail(stage, "b")
    assert not barred(stage)
