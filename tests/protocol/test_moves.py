"""Drains, notices, suspects, stragglers, growth and defragmentation."""

import itertools

import pytest

from phalanx_train.errors import ExitCode
from phalanx_train.protocol import orders
from phalanx_train.protocol.records import START, Checkpoint, Fault, Phase, Standing
from phalanx_train.protocol.view import NOTICE_WINDOW, SPARE_WINDOW, STEADY_TTLS
from tests.protocol.stage import Stage, running

TTL = 5
STEADY = STEADY_TTLS * TTL


def test_a_drain_halts_at_the_greatest_bid_and_restores_that_step_with_no_restart_counted():
    stage = running(max_restarts=0)
    assert stage.order(orders.drain, "b")
    stage.run()
    stage.say("a", bid=Checkpoint(1, 8))
    stage.run()
    assert (stage.job.move.node, stage.job.move.step) == ("b", None)
    stage.say("b", bid=Checkpoint(1, 7))
    stage.run()
    assert (stage.job.phase, stage.job.move.step) == (Phase.RUN, 8)
    halted = stage.checkpoint(8, ["ab", "ab"])
    stage.hand_over()
    assert (stage.gang, stage.job.restore, stage.job.move, stage.job.restarts.count) == ("ac", halted, None, 0)


def test_a_move_halts_after_the_restored_step_and_heeds_no_bid_of_an_earlier_epoch():
    stage = running(max_restarts=1)
    stage.checkpoint(100, ["ab", "ab"])
    stage.say("a", bid=Checkpoint(1, 200))
    stage.crash("a")
    stage.run()
    stage.order(orders.drain, "b")
    stage.say("b", bid=Checkpoint(2, 1))  # its workers have yet to commit
    stage.run()
    assert stage.job.move.step is None
    stage.say("a", bid=Checkpoint(2, 1))
    stage.run()
    assert stage.job.move.step == 101


def test_a_drain_with_nowhere_to_go_is_refused_and_a_drained_spare_is_not_used_until_it_is_undone():
    stage = running()
    assert stage.order(orders.drain, "c") and not stage.order(orders.drain, "b")
    stage.kill("b")
    stage.run()
    assert stage.job.reason == "no spare can replace b; c is drained"
    stage.order(orders.pardon, "c")
    stage.run()
    assert (stage.job.phase, stage.gang) == (Phase.RUN, "ac")


def test_a_move_waits_for_the_spare_that_it_is_for():
    stage = running()
    stage.say("a", suspect="XID 79")
    stage.hand_over(but="c")
    stage.wait(10 * SPARE_WINDOW)
    assert stage.decide() is None and stage.job.phase is Phase.PLAN
    stage.run()
    assert (stage.gang, stage.job.epoch) == ("cb", 2)


def test_an_engine_that_has_not_heard_of_a_rivals_claim_asks_for_no_move_onto_that_node():
    stage = running(shared=True)
    stage.say("b", suspect="XID 79")
    late = stage.decide()
    rival = Stage("c", size=1, job_id="rival", store=stage.store, shared=True)
    rival.run()
    assert late.says.startswith("Ask") and rival.gang == "c"
    assert not stage.store.transact(late.txn) and stage.decide() is None


def test_a_suspect_member_stays_until_there_is_a_sound_spare():
    stage = running()
    stage.say("c", suspect="XID 48")
    stage.say("a", suspect="XID 79")
    assert stage.decide() is None
    stage.say("c", suspect="")
    stage.hand_over()
    assert (stage.gang, str(stage.job.cause)) == ("cb", "a: the node is suspect (XID 79)")


def test_the_only_spare_goes_to_the_weightier_concern():
    stage = running()
    stage.say("a", suspect="XID 79")
    stage.order(orders.drain, "b")
    stage.hand_over()
    assert (stage.gang, stage.decide()) == ("ac", None)


def test_a_member_that_no_spare_fits_does_not_keep_the_job_on_another():
    stage = running(wide="a")
    stage.say("a", suspect="XID 79")
    stage.say("b", suspect="XID 79")
    stage.hand_over()
    assert stage.gang == "ac"


def test_no_move_is_asked_for_once_a_member_has_finished():
    stage = running()
    stage.say("a", done=1)
    stage.say("b", suspect="XID 79")
    assert stage.decide() is None


@pytest.mark.parametrize(("signalled", "gang"), [("b", "ac"), ("ba", None), ("bc", None)])
def test_a_notice_waits_a_second_and_stops_the_job_only_if_too_few_nodes_are_left(signalled, gang):
    stage = running()
    for node in signalled:
        assert stage.decide() is None
        stage.say(node, leaving="SIGTERM")
        stage.wait(NOTICE_WINDOW / 2)
    stage.wait(NOTICE_WINDOW)
    if gang:
        stage.hand_over()
        assert (stage.gang, stage.job.cause.fault) == (gang, Fault.MOVE)
    else:
        stage.run()
        assert (stage.job.exit_code, stage.job.reason) == (ExitCode.FAILURE, "stopped by SIGTERM to b")


def test_the_crashes_around_a_notice_are_not_counted():
    stage = running(max_restarts=0)
    stage.say("b", leaving="SIGTERM")
    stage.crash("a")
    stage.run()
    assert stage.job.phase is Phase.PLAN
    stage.wait(NOTICE_WINDOW)
    stage.run()
    assert (stage.job.phase, stage.gang, stage.job.restarts.count) == (Phase.RUN, "ac", 0)


@pytest.mark.parametrize("returns", [True, False])
def test_a_notice_does_not_stop_the_job_while_a_member_may_yet_come_back_from_an_outage(returns):
    stage = running()
    stage.say("b", leaving="SIGTERM")
    stage.expire("a")
    stage.reachable_since = stage.now
    stage.run()
    assert stage.job.phase is Phase.RUN
    if returns:
        stage.come_back("a")
    stage.wait(TTL)
    stage.run()
    assert stage.job.phase is (Phase.RUN if returns else Phase.STOPPED)


@pytest.mark.parametrize("returns", [True, False])
def test_after_an_outage_a_notice_waits_for_the_spare_to_register_again(returns):
    stage = running("abc")
    stage.expire("c")
    stage.say("b", leaving="SIGTERM")
    stage.reachable_since = stage.now
    stage.run()
    assert not stage.job.stop
    if returns:
        stage.come_back("c")
    stage.wait(TTL)
    stage.run()
    assert bool(stage.job.stop) is not returns


@pytest.mark.parametrize(("nodes", "gang", "restarts"), [("abc", "ac", 0), ("ab", "ab", 1)])
def test_a_suspects_crash_is_excused_only_if_the_next_try_is_on_another_node(nodes, gang, restarts):
    stage = running(nodes, max_restarts=1)
    stage.crash("b")
    stage.say("b", suspect="XID 79")
    stage.run()
    assert (stage.gang, stage.job.restarts.count) == (gang, restarts)


def test_a_job_shrinks_after_a_seal_and_grows_once_a_node_has_been_steady():
    stage = running(size=3, least=2)
    sealed = stage.checkpoint(5, ["ab", "bc", "ca"])
    stage.kill("a")
    stage.run()
    assert (stage.gang, stage.job.restore, stage.job.saved_ranks) == ("bc", sealed, 3)
    stage.wait(100)
    for _ in range(2):  # its agent is started again
        stage.join("d")
        stage.wait(STEADY - 1)
        assert stage.run(until="Ask") is None
    stage.say("d", suspect="XID 79")
    stage.say("d", suspect="")
    stage.wait(STEADY - 1)
    assert stage.run(until="Ask") is None
    assert stage.view.next_alarm() == stage.now + 1
    stage.wait(1)
    stage.hand_over()
    assert (stage.gang, stage.job.cause.detail) == ("bcd", "the job grows from 2 to 3 nodes")


def test_a_node_that_keeps_coming_and_going_waits_twice_as_long_and_is_then_not_grown_onto():
    stage = running("ab", least=1)
    for delay in (STEADY, 2 * STEADY, 1000):
        stage.kill("b")
        stage.run()
        stage.join("b")
        stage.wait(delay - 1)
        assert stage.run(until="Ask") is None
        if delay < 1000:
            stage.wait(1)
            stage.hand_over()
            assert stage.gang == "ab"
    assert stage.view.concerns["b"].standing is Standing.QUARANTINED


def test_a_job_grows_only_by_whole_pipelines():
    stage = running("ab", size=4, least=2, pp=2)
    stage.join("c")
    stage.wait(STEADY)
    assert stage.run(until="Ask") is None
    stage.join("d")
    stage.wait(STEADY)
    stage.hand_over()
    assert stage.gang == "abcd"


@pytest.mark.parametrize(
    "options", [{"nodes": "abc"}, {"nodes": "ab", "least": 1, "replace_stragglers": True}], ids=["unasked", "no spare"]
)
def test_a_straggler_stays_unless_the_user_opts_in_and_the_job_keeps_its_size(options):
    stage = running(**options)
    stage.say("b", slow="rank 1 takes twice as long")
    assert stage.decide() is None


def test_a_straggler_is_replaced_once_for_each_place():
    stage = running("abcd", replace_stragglers=True)
    stage.say("b", slow="rank 1 takes twice as long")
    stage.hand_over()
    assert stage.gang == "ac"
    stage.say("c", slow="rank 1 takes twice as long")
    assert stage.decide() is None
    stage.say("a", slow="rank 0 takes twice as long")
    stage.hand_over()
    assert stage.gang == "dc"


def test_defragmenting_replaces_only_the_nodes_outside_the_narrower_domain():
    stage = running("ax", racks={"a": "1", "x": "2", "y": "3", "b": "1"})
    stage.join("y")
    assert orders.tightening(stage.view) is None
    stage.join("b")
    stage.run()
    move = orders.tightening(stage.view)
    assert (stage.job.move, move.after.nodes, move.ranks) == (None, ("a", "b"), 1)
    stage.store.transact(move.decision.txn)
    stage.hand_over()
    assert (stage.gang, orders.tightening(stage.view)) == ("ab", None)


def repaired_wide():
    """A job on a and the distant x, which has replaced b."""
    stage = running("abx", racks={"a": "1", "b": "1", "x": "2", "y": "3"})
    stage.kill("b")
    stage.run()
    assert stage.gang == "ax"
    return stage


def test_a_gang_that_was_repaired_wide_tightens_once_a_near_node_has_stayed():
    stage = repaired_wide()
    stage.checkpoint(5, ["ax", "ax"])
    stage.join("y")
    stage.wait(STEADY)
    stage.join("b")
    stage.run()
    assert (stage.job.move, stage.job.epoch) == (None, 2)
    alarms = []
    while not stage.decide():
        alarms.append(stage.view.next_alarm() - stage.now)
        stage.wait(alarms[-1])
    assert sum(alarms) == pytest.approx(STEADY)
    stage.hand_over()
    assert (stage.gang, stage.job.epoch, stage.job.restarts.count) == ("ab", 3, 0)
    stage.checkpoint(6, ["ab", "ab"], previous=Checkpoint(2, 5))
    stage.wait(STEADY)
    assert stage.run() is None and stage.job.move is None


@pytest.mark.parametrize("obstacle", ["no seal", "a sick node", "a drained node"])
def test_a_gang_does_not_tighten_by_itself_if_that_may_lose_steps_or_the_node_is_unfit(obstacle):
    stage = repaired_wide()
    stage.join("b")
    if obstacle != "no seal":
        stage.checkpoint(5, ["ax", "ax"])
        stage.say("b", suspect="XID 79") if obstacle == "a sick node" else stage.order(orders.drain, "b")
    stage.wait(STEADY)
    stage.run()
    assert (stage.gang, stage.job.move) == ("ax", None)


def test_a_gang_that_began_wide_is_left_to_defrag():
    stage = running("ax", racks={"a": "1", "x": "2", "b": "1"})
    stage.checkpoint(5, ["ax", "ax"])
    stage.join("b")
    stage.wait(STEADY)
    stage.run()
    assert stage.job.move is None and orders.tightening(stage.view)


def test_a_gang_tightens_onto_the_node_that_has_stayed():
    stage = running("abx", racks={"a": "1", "b": "1", "c": "1", "x": "2"})
    stage.kill("b")
    stage.run()
    stage.checkpoint(5, ["ax", "ax"])
    stage.join("c")
    stage.wait(STEADY)
    stage.join("b")
    stage.run()
    stage.hand_over()
    assert stage.gang == "ac"


def test_a_gang_gives_up_tightening_onto_a_node_whose_pods_keep_dying():
    pods = [f"pod.{uid}@b" for uid in range(4)]
    stage = running(["a", pods[0], "x"], racks={"a": "1", "x": "2"} | dict.fromkeys(pods, "1"))
    waits, sealed = [], START
    for step, (old, new) in enumerate(itertools.pairwise(pods), 5):
        if stage.job.move:
            stage.hand_over()
        stage.kill(old)
        stage.run()
        sealed = stage.checkpoint(step, ["ax", "ax"], sealed)
        stage.join(new)
        stage.run()
        waits.append(next((n for n in range(1, 10) if (stage.wait(STEADY), stage.run(), stage.job.move)[-1]), None))
    assert waits == [1, 2, None]
