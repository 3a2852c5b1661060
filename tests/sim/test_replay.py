"""Replays small enough to work out on paper, and the advice that rests on them."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from phalanx_train.errors import UsageError
from phalanx_train.planner import Cluster, Layout, Placement
from phalanx_train.sim.ettr import HOUR, Regime
from phalanx_train.sim.fleet import Fleet, populate, reference_tree
from phalanx_train.sim.policies import RepairPolicy
from phalanx_train.sim.replay import locate, replay
from phalanx_train.sim.sizing import Site, advise
from phalanx_train.sim.trace import Outage, Trace
from phalanx_train.topology import Node, Tree

REGIME = Regime(interval=100, overhead=0, recovery=50)
TREE = Tree(Node(name, 8, path=(name[0],)) for name in ("a1", "a2", "a3", "b1", "b2"))
CROWDED = populate(reference_tree(40), 0.9, 1, seed=0)


def run(free, outages, policy=RepairPolicy.PHALANX, **options):
    """A gang on a1 and a2, for 1,000 seconds."""
    fleet = Fleet(Cluster(TREE, free.split()), Layout(8, tp=8), [Placement(TREE, ("a1", "a2"))])
    return replay(fleet, Trace([Outage(*each) for each in outages], 1000), policy, REGIME, seed=0, **options)


@pytest.mark.parametrize(
    ("free", "outages", "repairs", "waiting", "ettr"),
    [
        ("a3", [("a3", 230, 600)], 0, 0, 1),
        ("a3", [("a1", 230, 600)], 1, 0, 0.2 + 0.72),
        ("", [("a1", 230, 600)], 0, 0.37, 0.2 + 0.35),
        ("", [("a1", 230, 230)], 0, 0, 0.2 + 0.72),
        ("a3", [("a3", 100, 400), ("a1", 230, 600)], 1, 0.17, 0.2 + 0.55),
        ("a3", [("a1", 230, 600), ("a2", 230, 900)], 1, 0.37, 0.2 + 0.35),
        ("a3", [("a1", 230, 240), ("a2", 250, 600)], 2, 0, 0.2 + 0.7),
    ],
    ids=["idle node", "spare", "no spare", "no length", "spare is down", "burst", "during recovery"],
)
def test_time_is_accounted_for(free, outages, repairs, waiting, ettr):
    result = run(free, outages)
    assert (result.score.repairs, result.waiting, result.ettr) == pytest.approx((repairs, waiting, ettr))


def test_a_far_spare_slows_the_rest_of_the_run_and_a_moved_gang_does_not():
    ours, paper = (run("b1 b2", [("a1", 500, 600)], policy) for policy in (RepairPolicy.PHALANX, RepairPolicy.PAPER))
    assert (ours.score.level_kept, ours.score.most_ranks_moved, ours.mean_inflation) == (1, 16, 1)
    assert (paper.score.level_kept, paper.score.most_ranks_moved) == (0, 8)
    slower = (4 / 900 + 17.5 / 12.5) / (4 / 900 + 17.5 / 50)
    assert paper.mean_inflation == pytest.approx((1 + slower) / 2)


def test_a_gang_tightens_when_its_node_returns_at_the_cost_of_a_recovery_and_no_work():
    tightened, left = (run("b1", [("a1", 230, 600)], tightens=tightens) for tightens in (True, False))
    assert (tightened.tightenings, tightened.at_first_level, tightened.ettr) == pytest.approx((1, 0.63, 0.87))
    assert (left.tightenings, left.at_first_level, left.ettr) == pytest.approx((0, 0.23, 0.92))
    assert tightened.score == left.score


@settings(max_examples=50)
@given(
    st.dictionaries(st.integers(0, 39), st.tuples(st.integers(0, 10), st.integers(0, 10))),
    st.sampled_from([*RepairPolicy]),
)
def test_any_trace_leaves_the_fleet_as_it_was_and_no_time_counts_twice(faults, policy):
    outages = [Outage(f"node{index}", 100 * min(times), 100 * max(times)) for index, times in faults.items()]
    free = set(CROWDED.cluster.free)
    result = replay(CROWDED, Trace(outages, 1000), policy, REGIME, seed=0)
    assert min(result.ettr, result.waiting) >= 0 and result.ettr + result.waiting <= 1
    assert CROWDED.cluster.free == free


def test_a_traces_nodes_keep_their_names_or_get_places_of_their_own():
    def trace(*nodes):
        return Trace([Outage(node, 1, 2) for node in nodes], 2)

    located = locate(trace("b2", *"wxyz"), TREE, seed=0)
    assert located.outages[0].node == "b2" and located.nodes == sorted(TREE.nodes)
    with pytest.raises(UsageError, match="names 6 nodes, and the cluster has 5"):
        locate(trace(*"uvwxyz"), TREE, seed=0)


def test_the_advice_agrees_with_a_replay_and_with_youngs_interval():
    site = Site(node_mtbf=1000 * HOUR, repair=20 * HOUR, recovery=300, snapshot_cost=6)
    advice = advise(reference_tree(32), site, seed=0)
    best = advice.best
    assert 0 < best.spares < advice.by_spares[-1].spares
    assert best.goodput == max(option.goodput for option in advice.by_spares + advice.by_interval)
    assert best.interval_seconds == pytest.approx((2 * 6 * site.node_mtbf / (32 - best.spares)) ** 0.5, rel=0.25)
    assert advice.by_spares[0].waiting == pytest.approx(1 - (1000 / 1020) ** 32)
    assert (advice.replayed.waiting, advice.replayed.ettr) == pytest.approx((best.waiting, best.ettr), abs=0.01)
