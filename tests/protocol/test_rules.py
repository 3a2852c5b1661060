"""The ten rules of docs/protocol.md, on the pure core."""

import dataclasses

import pytest
from msgspec.structs import replace

from phalanx_train.errors import ExitCode
from phalanx_train.protocol import agent as actions
from phalanx_train.protocol.decide import decide
from phalanx_train.protocol.records import START, Checkpoint, Holding, Phase
from phalanx_train.protocol.view import ANSWER_WINDOW, Deserted
from tests.protocol.stage import Stage, running


def test_1_a_paused_engines_decision_is_harmless():
    stage = running(max_restarts=2)
    stage.crash("a")
    paused = stage.run(until="Commit")
    stage.run()
    stage.crash("b")
    stage.run(until="Commit")
    assert stage.store.transact(paused.txn) is None


def test_1_a_few_live_agents_are_named_as_engines():
    stage = running("abcde")
    assert stage.job.engines == ("a", "b", "c")
    stage.expire("c")
    stage.run()
    assert stage.job.engines == ("a", "b", "d")


def test_2_of_two_jobs_that_race_for_a_spare_one_gets_it_and_the_other_waits():
    one = running("ab", shared=True)
    other = running("xy", shared=True, job_id="other", store=one.store)
    for stage, victim in ((one, "b"), (other, "y")):
        stage.join("s")
        stage.kill(victim)
    commits = [stage.run(until="Commit") for stage in (one, other)]

    assert [bool(one.store.transact(commit.txn)) for commit in commits] == [True, False]
    other.run()
    assert (one.gang, other.job.phase) == ("as", Phase.WAITING)
    assert other.job.reason == "no spare can replace y; other jobs own s"


def test_2_a_commit_does_not_claim_a_node_that_died_after_the_plan():
    stage = running("abcd")
    stage.kill("b")
    commit = stage.run(until="Commit")
    stage.expire("c")
    assert stage.store.transact(commit.txn) is None
    stage.run()
    assert stage.gang == "ad"


def test_2_a_commit_fits_one_transaction_at_any_gang_size():
    stage = running([f"n{index}" for index in range(301)], size=300, shared=True)
    stage.kill("n299")
    commit = stage.run(until="Commit")
    assert stage.store.transact(commit.txn)
    assert stage.job.members[-1].node == "n300"


def test_2_the_nodes_of_a_job_without_agents_are_freed_and_its_epoch_is_ended():
    gone = running("ab", shared=True, job_id="gone")
    replacement = Stage("ab", shared=True, store=gone.store)
    replacement.run()
    assert replacement.job.phase is Phase.WAITING
    freeing = decide(dataclasses.replace(replacement.view, deserted=(Deserted(gone.keys, gone.seen_job),)))
    assert replacement.store.transact(freeing.txn) is None, "its agents are alive after all"

    gone.expire("a")
    gone.expire("b")
    assert replacement.store.transact(freeing.txn)
    replacement.run()
    assert (replacement.gang, gone.job.phase) == ("ab", Phase.PLAN)


def test_3_a_failure_in_restore_starts_another_epoch():
    stage = running("abcd")
    stage.kill("b")
    stage.store.transact(stage.run(until="Commit").txn)
    assert (stage.job.phase, stage.gang) == (Phase.RESTORE, "ac")
    stage.kill("c")
    stage.run()
    assert (stage.job.phase, stage.job.epoch, stage.gang) == (Phase.RUN, 3, "ad")


@pytest.mark.parametrize("spare_comes", [True, False])
def test_3_too_little_capacity_means_waiting_with_the_reason_until_the_join_timeout(spare_comes):
    stage = running("ab", join_timeout=100)
    stage.kill("b")
    stage.run()
    assert (stage.job.phase, stage.job.reason) == (Phase.WAITING, "no spare can replace b")
    stage.wait(99)
    stage.join("c") if spare_comes else stage.wait(1)
    stage.run()
    assert (stage.job.phase, stage.job.exit_code) == ((Phase.RUN, 0) if spare_comes else (Phase.FAILED, 75))


def test_4_before_the_first_seal_the_start_is_restored():
    stage = running()
    stage.kill("a")
    stage.run()
    assert (stage.job.epoch, stage.job.restore, stage.job.sources) == (2, START, ())


def test_5_and_6_an_older_checkpoint_stands_in_and_the_newer_is_abandoned_for_good():
    stage = running("abcd")
    older = stage.checkpoint(10, ["ab", "ab"])
    stage.checkpoint(20, ["ab", "b"], previous=older)
    stage.expire("b")
    stage.run()
    assert stage.job.restore == older
    assert [seal.checkpoint for seal in stage.view.seals] == [older]

    stage.come_back("b")
    stage.crash("a")
    stage.run()
    assert (stage.job.epoch, stage.job.restore) == (3, older)


def test_5_the_job_waits_for_a_silent_holder():
    stage = running()
    sealed = stage.checkpoint(10, ["a", "b"])
    stage.expire("b")
    stage.run()
    assert stage.job.phase is Phase.WAITING
    assert "silent b may return" in stage.job.reason
    stage.come_back("b")
    stage.run()
    assert (stage.job.phase, stage.job.restore) == (Phase.RUN, sealed)


def test_5_sealed_work_that_is_lost_fails_the_job_and_never_returns_to_the_start():
    stage = running()
    stage.checkpoint(10, ["a", "b"])
    stage.kill("b")
    stage.run()
    assert (stage.job.phase, stage.job.exit_code) == (Phase.FAILED, ExitCode.INFRASTRUCTURE)
    assert "no live node has a good copy of the checkpoint of step 10 for rank 1" in stage.job.reason


def test_5_shards_that_are_not_the_sealed_ones_do_not_count():
    stage = running()
    sealed = stage.checkpoint(10, ["a", "b"])
    stage.say("b", holdings=(Holding(sealed, {1: "other bytes"}),))
    stage.crash("a")
    stage.run()
    assert "do not match its seal" in stage.job.reason


def test_7_survivors_keep_their_ranks():
    stage = running("bcdaz", size=3)
    assert stage.gang == "abc"
    stage.kill("a")
    stage.run()
    assert stage.gang == "dbc"


def test_8_expiries_count_only_a_lease_ttl_after_an_outage():
    stage = running(lease_ttl=5)
    for node in "abc":
        stage.expire(node)
    stage.reachable_since = stage.now
    stage.come_back("a")
    stage.come_back("c")
    stage.wait(4.9)
    stage.run()
    assert (stage.job.phase, stage.job.epoch) == (Phase.RUN, 1)
    stage.wait(0.1)
    detect = stage.decide()
    assert detect.says == "Detect: b: the node fell silent and its lease expired"
    stage.come_back("b")
    assert stage.store.transact(detect.txn) is None


@pytest.mark.parametrize("answers", [True, False])
def test_9_an_accusation_stands_unless_the_accused_answers(answers):
    stage = running()
    stage.accuse("b")
    stage.run()
    assert stage.job.phase is Phase.RUN
    assert stage.view.next_alarm() == ANSWER_WINDOW
    stage.wait(ANSWER_WINDOW)
    detect = stage.decide()
    if answers:
        stage.store.transact(actions.answer(stage.keys, stage.agents["b"].peer))
    assert bool(stage.store.transact(detect.txn)) != answers


def test_10_a_new_launch_of_the_same_id_starts_afresh_with_epochs_still_rising():
    stage = running("ab")
    stage.checkpoint(10, ["ab", "ab"])
    stage.expire("a")
    stage.expire("b")
    stage.join("x")
    stage.join("y")
    stage.run()
    assert (stage.job.run, stage.job.epoch, stage.job.restore, stage.gang) == (2, 2, START, "xy")


def test_a_seal_is_made_once_has_a_constant_size_and_deletes_all_but_its_predecessor():
    stage, previous = running(), START
    for step, ranks in ((10, 10), (20, 99), (30, 50)):
        previous = stage.checkpoint(step, ["a"] * ranks, previous)
    assert [seal.checkpoint.step for seal in stage.view.seals] == [30, 20]
    assert len({len(entry.value) for entry in stage.store.read(stage.keys.seals).entries}) == 1
    assert stage.store.transact(actions.seal(stage.keys, stage.seen_job, Checkpoint(1, 30), {0: "x"}, START)) is None


def test_a_latecomer_is_told_both_values_of_a_setting_that_differs():
    spec = Stage("a").spec
    assert actions.disagreement(spec, replace(spec, join_timeout=1)) is None
    assert actions.disagreement(spec, replace(spec, max_nodes=3)) == "--nnodes is 2:3 here, but 2:2 in the job"


def test_a_verdict_stands_for_its_own_launch_alone_and_not_if_the_infrastructure_failed():
    job = running(launch="one").job
    succeeded = replace(job, phase=Phase.SUCCEEDED)
    assert actions.verdict_stands(succeeded, job.spec) and not actions.verdict_stands(job, job.spec)
    assert not actions.verdict_stands(succeeded, replace(job.spec, launch="two"))
    assert not actions.verdict_stands(replace(job, phase=Phase.FAILED, exit_code=ExitCode.INFRASTRUCTURE), job.spec)
    unnamed = replace(job.spec, launch="")
    assert not actions.verdict_stands(replace(succeeded, spec=unnamed), unnamed)
