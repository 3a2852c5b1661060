from collections import Counter
from itertools import combinations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from phalanx_train.planner import Cluster, FairQueue, Layout, Placement, Workload, place
from phalanx_train.planner.costs import volume_cost
from phalanx_train.planner.placement import place_around, why_not
from phalanx_train.topology import Node, Tree
from phalanx_train.topology.tree import LEAF_SWITCH, NODE, NVLINK
from tests.planner.trees import racks, ragged, subsets, tp_groups_are_whole

layouts = st.builds(Layout, st.just(2), st.sampled_from([1, 1, 2, 3, 4]), st.integers(1, 2))


def exactly(cluster, layout, nodes):
    if placement := place(cluster, layout, nodes, nodes):
        cluster.take(placement.nodes)
    return placement


def least_level(tree, free, layout, size):
    """By trying every set of nodes, and measuring every pair in it. None if no set can hold the TP groups."""

    def can_hold(nodes):
        counts = Counter(tree.nodes[node].nvlink for node in nodes)
        return layout.block == 1 or (None not in counts and not any(count % layout.block for count in counts.values()))

    def level(nodes):
        shared = (
            [d.level for d in tree.home[a].upwards() if d in tree.home[b].upwards()] for a, b in combinations(nodes, 2)
        )
        return max(map(min, shared), default=NODE)

    whole = size * layout.slots % (layout.tp * layout.pp) == 0
    return min((level(nodes) for nodes in combinations(free, size) if whole and can_hold(nodes)), default=None)


@settings(max_examples=600)
@given(ragged(), layouts, st.integers(1, 3), st.integers(0, 4), st.data())
def test_the_gang_is_the_largest_that_fits_at_the_least_level_that_brute_force_finds(tree, layout, least, more, data):
    free = data.draw(subsets(tree.nodes))
    cluster = Cluster(tree, free)
    placement = place(cluster, layout, least, least + more)
    levels = {size: least_level(tree, free, layout, size) for size in range(least, least + more + 1)}
    best = max((size for size in levels if levels[size]), default=None)
    if best is None:
        assert placement is None and why_not(cluster, layout, least, least + more)
    else:
        assert (len(set(placement.nodes) & free), placement.level) == (best, levels[best])
        assert tp_groups_are_whole(placement, layout)
        assert list(placement.nodes) == [node for node in tree.nodes if node in placement.nodes]
    assert cluster.free == free


@given(ragged(14), st.lists(st.tuples(layouts, st.integers(1, 4))), st.data())
def test_gangs_are_disjoint_and_leave_each_domain_its_spares_whatever_order_the_nodes_came_in(tree, requests, data):
    spares = {domain.path: data.draw(st.sampled_from([0, 0, 1])) for domain in tree.root.downwards()}
    outcomes = []
    for each in (tree, Tree(data.draw(st.permutations(list(tree.nodes.values()))))):
        cluster = Cluster(each, each.nodes, {domain: spares[domain.path] for domain in each.root.downwards()})
        outcomes.append([node for request in requests if (gang := exactly(cluster, *request)) for node in gang.nodes])
        assert all(cluster.counts[domain] >= kept for domain, kept in cluster.spares.items())
    assert outcomes[0] == outcomes[1] and len(set(outcomes[0])) == len(outcomes[0])


@given(st.sampled_from([1, 2, 4, 8]), st.sampled_from([1, 2, 4, 8, 16]), st.integers(1, 3), st.integers(1, 3))
def test_data_parallel_peers_are_on_equal_rails(slots, tp, pp, dp):
    ranks = max(tp, slots) * pp * dp
    groups = dict(Layout(slots, tp, pp).groups(ranks))
    assert list(groups) == ["tp", "dp", "pp"]
    assert all(sorted(rank for group in each for rank in group) == list(range(ranks)) for each in groups.values())
    for group in groups["dp"]:  # where a node holds several of its ranks, every node uses the same GPUs
        rails = [{rank % slots for rank in group if rank // slots == node} for node in {r // slots for r in group}]
        assert all(each == rails[0] for each in rails) and len(rails[0]) == max(slots // tp, 1)


def test_72_ranks_fit_one_nvl72_and_so_do_three_gangs_of_24():
    tree = racks(3, 18, slots=4, nvlink=True)
    cluster = Cluster(tree, tree.nodes)
    assert exactly(cluster, Layout(4, tp=72), 18).level == NVLINK
    gangs = [exactly(cluster, Layout(4, tp=8), 6) for _ in range(3)]
    assert {gang.level for gang in gangs} == {NVLINK} and len({gang.span for gang in gangs}) == 1


def test_ties_go_to_the_fullest_domain_and_then_to_an_aligned_run():
    tree = racks(2, 8)
    cluster = Cluster(tree, tree.nodes.keys() - {"b1"})
    assert [exactly(cluster, Layout(), size).nodes for size in (2, 1, 4)] == [
        ("b2", "b3"),
        ("b0",),
        ("b4", "b5", "b6", "b7"),
    ]


def test_a_flat_cluster_gives_its_first_nodes_in_natural_order():
    tree = Tree(Node(name) for name in ("node66", "node7", "node100"))
    assert place(Cluster(tree, tree.nodes), Layout(), 2, 2).nodes == ("node7", "node66")


def test_a_gang_that_spans_pods_takes_whole_ones_first_and_costs_more():
    tree, layout = racks(6, 2), Layout(8, tp=8)
    wide = place(Cluster(tree, tree.nodes.keys() - {"a0"}), layout, 6, 6)
    assert (wide.nodes, wide.level) == (("b0", "b1", "c0", "c1", "d0", "d1"), LEAF_SWITCH + 2)
    near, far = (volume_cost(Placement(tree, nodes), layout, Workload()) for nodes in (("a0", "a1"), ("a0", "c0")))
    assert near == pytest.approx(16 * 4 / 900 + 16 * 17.5 / 50)
    assert far > 7 * near


def test_small_gangs_pass_a_large_one_only_so_often():
    tree, queue = racks(1, 4), FairQueue(patience=2)
    cluster = Cluster(tree, tree.nodes.keys() - {"a0"})
    for job, nodes in (("large", 4), ("one", 1), ("two", 1), ("three", 1)):
        queue.add(job, Layout(), nodes)
    assert [job for job, _ in queue.admit(cluster)] == ["one", "two"]
    assert not list(queue.admit(cluster))
    cluster.release(tree.nodes)
    assert [job for job, _ in queue.admit(cluster)] == ["large"] and len(queue) == 1


def test_a_pinned_node_keeps_its_index_and_gets_its_neighbours():
    tree = Tree(Node(name, 1, path=(name[0],), nvlink=name[0]) for name in ("p1", "p2", "q1", "q2", "q3", "r1"))
    cluster = Cluster(tree, tree.nodes.keys() - {"q2"})
    assert place_around(cluster, Layout(), {"q2": 1}, 2, 2).nodes == ("q1", "q2")
    assert place_around(cluster, Layout(tp=2), {"q2": 2}, 4, 4).nodes == ("p1", "p2", "q2", "q1")
    assert place_around(Cluster(tree, ["r1"]), Layout(), {"q2": 3}, 2, 4).nodes == ("q2", "r1")
