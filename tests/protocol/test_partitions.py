"""Which node the job does without when links between its agents stay broken."""

import pytest

from phalanx_train.checkpoint.fetch import peers_to_ask
from phalanx_train.protocol import orders
from phalanx_train.protocol.records import BrokenLink, Fault, Phase, Standing
from tests.protocol.stage import running


def training(nodes="abc", **options):
    stage = running(nodes, **options)
    ring = stage.gang + stage.gang[0]
    stage.checkpoint(3, [ring[rank : rank + 2] for rank in range(len(stage.gang))])
    return stage


def cut(stage, links, lasting=True, needed=False):
    """`links` is like "ab cb": a cannot reach b, nor can c."""
    for node, other in links.split():
        link = BrokenLink(stage.agents[other].peer.incarnation, lasting, needed)
        others = (each for each in stage.agents[node].broken_links if each.incarnation != link.incarnation)
        stage.say(node, broken_links=(*others, link))


def heal(stage):
    for node in stage.leases:
        stage.say(node, broken_links=())


def outcome(stage):
    stage.run()
    return stage.job.epoch, stage.gang, "".join(sorted(stage.job.unreachable))


@pytest.mark.parametrize(
    ("nodes", "options", "links", "expected"),
    [
        pytest.param("abc", {}, "ab ba cb", (2, "ac", "b"), id="a member is cut off"),
        pytest.param("abc", {}, "ab ba ca", (2, "cb", "a"), id="the first member is cut off"),
        pytest.param("abc", {}, "ab ba", (2, "ac", "b"), id="of two alike the later rank goes"),
        pytest.param("abc", {}, "ba", (2, "ac", "b"), id="one direction is enough"),
        pytest.param("abcd", {}, "ab ca db", (2, "ad", "bc"), id="a spare that is cut from a survivor is passed over"),
        pytest.param("abcdef", {"size": 4}, "ac ad bc bd", (2, "abef", "cd"), id="two members are cut off"),
        pytest.param("ab", {"least": 1}, "ab ba", (2, "a", "b"), id="an elastic job shrinks"),
        pytest.param("ab", {}, "ab ba", (1, "ab", ""), id="no spare"),
        pytest.param("abcde", {"size": 4}, "ac ad bc bd", (1, "abcd", ""), id="too few spares"),
        pytest.param("abc", {}, "ab ac bc", (1, "ab", "c"), id="nobody reaches anybody"),
        pytest.param("abcd", {}, "ca da", (1, "ab", "cd"), id="only spares cannot reach a member"),
        pytest.param("abcd", {}, "cd", (1, "ab", "d"), id="two spares cannot reach each other"),
    ],
)
def test_the_job_does_without_one_end_of_each_lasting_link(nodes, options, links, expected):
    stage = training(nodes, **options)
    cut(stage, links)
    assert outcome(stage) == expected
    stage.wait(60)
    assert outcome(stage) == expected
    assert (stage.job.phase, stage.job.restarts.count) == (Phase.RUN, 0)


def test_the_cause_names_the_links_and_the_cut_off_node_is_asked_for_shards_last():
    stage = training(max_restarts=0)
    cut(stage, "ab ca")
    stage.run()
    job = stage.job
    assert (job.cause.fault, str(job.cause)) == (Fault.LOSS, "a: the node is unreachable (no link to b, c)")
    assert job.restore.step == 3
    assert [peer.node for peer in peers_to_ask(job, stage.agents["c"].peer, 0)] == ["b", "a"]


def test_a_newly_broken_link_is_not_acted_on_but_helps_to_say_who_is_cut_off():
    stage = training()
    cut(stage, "ab ba ca", lasting=False)
    assert outcome(stage) == (1, "ab", "")
    cut(stage, "ab")
    assert outcome(stage) == (2, "cb", "a")


def test_a_wrong_guess_is_undone():
    stage = training()
    cut(stage, "ab")
    assert outcome(stage) == (2, "ac", "b")
    cut(stage, "ac")
    assert outcome(stage) == (3, "bc", "a")


def test_a_spare_that_comes_later_is_used():
    stage = training("ab")
    cut(stage, "ab ba")
    assert outcome(stage) == (1, "ab", "")
    stage.join("c")
    assert outcome(stage) == (2, "ac", "b")


def test_a_node_is_used_again_once_its_links_work_and_not_before():
    stage = training()
    cut(stage, "ab cb")
    stage.run()
    stage.kill("c")
    stage.run()
    assert stage.job.phase is Phase.WAITING and "b is unreachable (no link to a, c)" in stage.job.reason
    heal(stage)
    assert outcome(stage) == (3, "ab", "")


def test_a_keeper_that_is_cut_off_is_replaced_within_the_epoch():
    stage = training(size=1)
    assert [keeper.node for keeper in stage.job.keepers] == ["b"]
    cut(stage, "ab")
    assert outcome(stage) == (1, "a", "b")
    assert [keeper.node for keeper in stage.job.keepers] == ["c"]


def test_a_drain_that_the_cut_holds_up_completes_and_outlasts_the_cut():
    stage = training()
    assert stage.order(orders.drain, "b")
    cut(stage, "ab")
    assert outcome(stage) == (2, "ac", "b")
    heal(stage)
    stage.run()
    assert [(concern.node, concern.standing) for concern in stage.job.barred] == [("b", Standing.DRAINED)]


def test_workers_without_a_state_are_left_to_run_and_get_the_spare_if_they_fail():
    stage = running(max_restarts=1)
    cut(stage, "ab ba cb")
    assert outcome(stage)[:2] == (1, "ab")
    stage.crash("a")
    assert outcome(stage) == (2, "ac", "b")


def test_a_link_that_the_first_checkpoint_needs_is_acted_on_before_any_seal():
    stage = running()
    cut(stage, "ab", needed=True)
    assert outcome(stage) == (2, "ac", "b")


def test_a_job_that_has_finished_succeeds_whatever_its_links():
    stage = training()
    cut(stage, "ab")
    for node in "ab":
        stage.say(node, done=1)
    stage.run()
    assert (stage.job.phase, stage.job.epoch) == (Phase.SUCCEEDED, 1)


def test_a_link_that_has_healed_since_the_engines_view_ends_no_epoch():
    stage = training()
    cut(stage, "ab")
    decision = stage.decide()
    heal(stage)
    assert decision.says.startswith("Detect") and not stage.store.transact(decision.txn)
