"""The policies on the same failures, on the paper's cluster."""

import statistics

import pytest

from phalanx_train.sim.experiments import compare, draw, run_experiments
from phalanx_train.sim.fleet import populate, reference_tree
from phalanx_train.topology import Node, Tree


@pytest.fixture(scope="module")
def experiments():
    return run_experiments(populate(reference_tree(16_384), 0.904, 1, seed=0), failures=400, seed=0)


def test_the_cluster_is_the_papers(experiments):
    cluster = experiments.cluster
    assert (cluster.gpus, cluster.pods, cluster.pods_with_their_spares) == (131_072, 64, 64)
    assert (round(cluster.fill, 3), round(cluster.spare_share, 4)) == (0.904, 0.0039)


def test_phalanx_keeps_the_level_and_pays_in_ranks_moved(experiments):
    for scores, failures in ((experiments.all_gangs, 400), (experiments.gangs_of_64_ranks_up, 80)):
        assert {score.repairs for score in scores.values()} == {failures}
        ours, paper, blind = scores["phalanx"], scores["paper"], scores["blind"]
        assert ours.level_kept >= 0.99 > paper.level_kept > blind.level_kept
        assert ours.p95_inflation == 1
        assert ours.mean_ranks_moved > paper.most_ranks_moved == 8


def test_the_inflations_of_the_papers_table_5_reproduce(experiments):
    scores = experiments.gangs_of_64_ranks_up
    assert scores["paper"].p95_inflation == pytest.approx(3.98, abs=0.01)
    assert scores["scatter"].median_inflation == pytest.approx(8.89, abs=0.1)
    assert scores["scatter"].p95_inflation == pytest.approx(8.98, abs=0.01)


def test_every_failure_strikes_the_cluster_as_it_was_filled():
    fleet = populate(reference_tree(1024), 0.9, 1, seed=0)
    before = set(fleet.cluster.free), dict(fleet.cluster.counts)
    failures = draw(fleet.gangs, 50, seed=0, by_node=True)
    assert compare(fleet, failures, seed=0) == compare(fleet, failures, seed=0)
    assert (fleet.cluster.free, fleet.cluster.counts) == before


def test_a_full_cluster_makes_no_repair():
    fleet = populate(reference_tree(64), 1, 0, seed=0)
    assert {score.repairs for score in compare(fleet, draw(fleet.gangs, 5, 0, False), 0).values()} == {0}


def test_churn_keeps_the_fill_the_spares_and_large_gangs():
    tree = reference_tree(2048)
    fleets = [populate(tree, 0.9, 1, seed, churn=200) for seed in range(3)]
    for fleet in fleets:
        assert sorted([*fleet.cluster.free, *(n for gang in fleet.gangs for n in gang.nodes)]) == sorted(tree.nodes)
        assert fleet.fill == pytest.approx(0.9, abs=0.003)
        assert all(fleet.cluster.counts[pod] for pod in tree.root.children)
    assert statistics.mean(len(gang.nodes) for fleet in fleets for gang in fleet.gangs) > 25


@pytest.mark.parametrize(
    ("path", "pods"),
    [("", ["the cluster"]), ("rack{rack}", ["the cluster"]), ("core/pod{pod}/rack{rack}", ["core/pod0", "core/pod1"])],
)
def test_a_pod_is_the_switch_above_the_leaf_switches(path, pods):
    paths = (path.format(pod=index // 8, rack=index // 4).split("/") if path else () for index in range(16))
    tree = Tree(Node(f"n{index}", 8, path=tuple(each)) for index, each in enumerate(paths))
    assert list(map(str, populate(tree, 0.5, 1, seed=0).cluster.spares)) == pods
