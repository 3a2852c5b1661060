from collections import Counter

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from phalanx_train.planner import Cluster, Layout, Placement, Remedy, Workload, place, replan
from phalanx_train.planner.placement import replica_holders
from phalanx_train.topology import Node, Tree
from tests.planner.trees import racks, ragged, tp_groups_are_whole

FLAT = Layout(8)


def repair(tree, gang, lost, free, layout=FLAT, least=None, **options):
    gang = Placement(tree, tuple(gang.split()))
    found = replan(Cluster(tree, free.split()), gang, layout, lost.split(), least or len(gang.nodes), **options)
    return found and (" ".join(found.placement.nodes), found.remedy)


@settings(max_examples=600)
@given(ragged(14), st.sampled_from([1, 1, 4]), st.integers(1, 4), st.data())
def test_a_repair_is_sound_and_waits_only_when_no_gang_fits(tree, tp, size, data):
    layout, cluster = Layout(2, tp), Cluster(tree, tree.nodes)
    assume(gang := place(cluster, layout, 1, size))
    lost = data.draw(st.sets(st.sampled_from(gang.nodes), min_size=1))
    cluster.take([*gang.nodes, *data.draw(st.sets(st.sampled_from(list(tree.nodes)), max_size=4))])
    least, free, counts = data.draw(st.integers(1, len(gang.nodes))), set(cluster.free), dict(cluster.counts)
    found = replan(cluster, gang, layout, lost, least)
    assert (cluster.free, cluster.counts) == (free, counts)

    usable = free | set(gang.nodes) - lost
    best = place(Cluster(tree, usable), layout, least, len(gang.nodes))
    assert (found is None) == (best is None)
    if found:
        after = found.placement
        assert len(set(after.nodes) & usable) == len(after.nodes) == len(best.nodes)
        assert tp_groups_are_whole(after, layout)
        assert (found.remedy is Remedy.SHRINK) == (len(after.nodes) < len(gang.nodes))
        if found.remedy in (Remedy.SPARE, Remedy.BLOCK, Remedy.GANG):
            assert after.level <= gang.level
        if found.remedy is Remedy.SPARE or (found.remedy is Remedy.WIDER and tp == 1):
            assert all(old in lost or old == new for old, new in zip(gang.nodes, after.nodes, strict=True))
        if found.remedy is Remedy.WIDER:
            assert best.level > gang.level or after.level <= gang.level


@pytest.mark.parametrize(
    ("free", "options", "outcome"),
    [
        ("a2 b0 b1 c0", {}, ("a0 a2", Remedy.SPARE)),
        ("b0 c0 c1", {}, ("c0 c1", Remedy.GANG)),
        ("b0 c0 c1", {"workload": Workload(horizon_seconds=10)}, ("a0 b0", Remedy.WIDER)),
        ("c0 b0", {}, ("a0 b0", Remedy.WIDER)),
        ("", {"least": 1}, ("a0", Remedy.SHRINK)),
        ("", {}, None),
    ],
)
def test_the_remedies_come_in_order(free, options, outcome):
    assert repair(racks(4, 3), "a0 a1", "a1", free, **options) == outcome


def test_no_hole_takes_from_afar_the_spare_that_is_next_to_another():
    assert repair(racks(4, 3), "a0 b0 c0", "a0 b0", "b1 c1") == ("c1 b1 c0", Remedy.SPARE)


def test_a_tp_group_across_nodes_is_repaired_in_its_nvlink_domain_or_moves_as_one_block():
    tree, layout, gang = racks(2, 4, slots=4, nvlink=True), Layout(4, tp=8), "a0 a1 b0 b1"
    assert repair(tree, gang, "a1", "a3 b2 b3", layout) == ("a0 a3 b0 b1", Remedy.SPARE)
    assert repair(tree, gang, "a1", "b2 b3", layout) == ("b2 b3 b0 b1", Remedy.BLOCK)
    assert repair(tree, gang, "a1", "b2", layout) is None
    assert repair(tree, gang, "a1", "b2", layout, least=2) == ("b0 b1", Remedy.SHRINK)


def test_a_spare_must_be_as_wide_and_a_warm_one_goes_first():
    tree = Tree(Node(name, 4 if name == "c" else 8) for name in "abcde")
    assert repair(tree, "a b", "a", "c d e", preferred={"c", "e"}) == ("e b", Remedy.SPARE)
    assert repair(tree, "a b", "a", "c") is None


@given(st.lists(st.tuples(st.sampled_from("pq"), st.sampled_from("abc")), min_size=1, max_size=12), st.integers(1, 4))
def test_replicas_are_spread_evenly_and_go_to_another_rack_as_far_as_that_allows(paths, copies):
    holders, others = replica_holders(paths, copies), min(copies, len(paths)) - 1
    assert all(len(set(each) - {owner}) == len(each) == others for owner, each in enumerate(holders))
    assert all(sum(node in each for each in holders) == others for node in range(len(paths)))
    if others:
        elsewhere = sum(paths[owner] != paths[each[0]] for owner, each in enumerate(holders))
        assert elsewhere >= min(len(paths), 2 * (len(paths) - max(Counter(paths).values())))
