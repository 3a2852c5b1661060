"""Rails decide between choices of one size and level, and never change either."""

from dataclasses import replace
from itertools import combinations

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from phalanx_train.planner import Cluster, Layout, Placement, place, replan
from phalanx_train.planner.placement import grow, tighten
from phalanx_train.topology import Node, Tree
from tests.planner.trees import ragged, subsets

RAILS = {"": ("nic0", "nic1"), "!": ("nic1", "nic1"), "?": ()}


def cluster_of(names, gang="", nvlink=False):
    """A name is a pod, a rack and a number. A node with "!" has lost a NIC, and one with "?" has unknown rails."""
    tree = Tree(
        Node(name, 2, path=tuple(name[:2]), nvlink=name[:2] if nvlink else None, rails=RAILS[name[3:]])
        for name in f"{names} {gang}".split()
    )
    return Cluster(tree, names.split()), Placement(tree, tuple(gang.split()))


@pytest.mark.parametrize(
    ("free", "expected"),
    [
        ("pa1 pa2! pa3", "pa1 pa3"),
        ("pa1 pa2! pb1 pb2 pb3", "pb1 pb2"),
        ("pa1 pa2! pa3! pb1", "pa2! pa3!"),
        ("pa1 pa2! pb1", "pa1 pa2!"),
        ("pa1 pa2? pa3!", "pa1 pa2?"),
    ],
)
def test_a_gang_is_placed_on_one_set_of_rails_unless_that_would_widen_it(free, expected):
    assert " ".join(place(cluster_of(free)[0], Layout(), 2, 2).nodes) == expected


def test_a_node_on_other_rails_counts_as_the_spare_that_is_kept_back():
    tree = cluster_of("pa1! pa2 pa3")[0].tree
    assert place(Cluster(tree, tree.nodes, {tree.root: 1}), Layout(), 2, 2).nodes == ("pa2", "pa3")


@pytest.mark.parametrize(
    ("gang", "lost", "free", "expected"),
    [
        ("pa1 pa2", "pa1", "pa3! pa4", "pa4 pa2"),
        ("pa1 pb1", "pa1", "pa3! pc1", "pc1 pb1"),
        ("pa1 pa2", "pa1", "pa3! pc1", "pa3! pa2"),
        ("pa1 pa2", "pa1", "pb1! pc1 qa1", "pc1 pa2"),
        ("pa1! pa2", "pa1!", "pa3! pa4", "pa4 pa2"),
        ("pa1 pa2 pa3", "pa1 pa2", "pa4! pa5! pa6", "pa6 pa4! pa3"),
    ],
    ids=["as near", "farther inside the span", "not outside it", "equally far outside", "the survivors'", "too few"],
)
def test_a_spare_on_the_gangs_rails_goes_first_though_others_are_warm(gang, lost, free, expected):
    cluster, placement = cluster_of(free, gang)
    warm = [node for node in cluster.free if "!" in node]
    repair = replan(cluster, placement, Layout(), lost.split(), len(placement.nodes), warm, workload=None)
    assert " ".join(repair.placement.nodes) == expected


def test_a_tp_block_moves_to_an_nvlink_domain_on_the_gangs_rails():
    cluster, gang = cluster_of("pc1! pc2! pd1 pd2", "pa1 pa2 pb1 pb2", nvlink=True)
    assert replan(cluster, gang, Layout(2, tp=4), ["pa1"], 4).placement.nodes == ("pd1", "pd2", "pb1", "pb2")


def test_a_gang_grows_and_tightens_onto_its_own_rails():
    cluster, gang = cluster_of("pa2! pa3", "pa1")
    assert grow(cluster, gang, Layout(), 2).nodes == ("pa1", "pa3")
    cluster, gang = cluster_of("pa2! pa3", "pa1 qa1")
    assert tighten(cluster, gang, Layout()).nodes == ("pa1", "pa3")


@st.composite
def twins(draw, most):
    """A tree, and the same with rails."""
    plain = draw(ragged(most))
    kinds = st.sampled_from(list(RAILS.values()))
    return plain, Tree(replace(node, rails=draw(kinds)) for node in plain.nodes.values())


def is_aligned(tree, nodes):
    return len({tree.nodes[node].rails for node in nodes} - {()}) < 2


@settings(max_examples=300)
@given(twins(9), st.integers(1, 4), st.data())
def test_a_placement_is_aligned_whenever_brute_force_finds_such_a_one_at_its_level(trees, size, data):
    free = data.draw(subsets(trees[0].nodes))
    plain, railed = (place(Cluster(tree, free), Layout(), 1, size) for tree in trees)
    assume(plain)
    assert (len(railed.nodes), railed.level) == (len(plain.nodes), plain.level)
    rivals = (Placement(trees[1], nodes) for nodes in combinations(sorted(free), len(plain.nodes)))
    possible = any(is_aligned(trees[1], each.nodes) and each.level == plain.level for each in rivals)
    assert is_aligned(trees[1], railed.nodes) == possible


@settings(max_examples=300)
@given(twins(12), st.integers(2, 4), st.data())
def test_rails_cost_a_repair_neither_nodes_nor_a_level(trees, size, data):
    assume(gang := place(Cluster(trees[0], trees[0].nodes), Layout(), size, size))
    lost = data.draw(st.sets(st.sampled_from(gang.nodes), min_size=1, max_size=size - 1))
    free = data.draw(subsets(trees[0].nodes)) - set(gang.nodes)
    plain, railed = (
        replan(Cluster(tree, free), Placement(tree, gang.nodes), Layout(), lost, 1).placement for tree in trees
    )
    assert len(set(railed.nodes)) == len(plain.nodes)
    assert railed.level <= max(plain.level, gang.level)
