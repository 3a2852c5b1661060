"""Growing and tightening, against a search of every choice."""

from itertools import combinations

from hypothesis import assume, given, settings
from hypothesis import strategies as st

from phalanx_train.planner import Cluster, Layout, Placement
from phalanx_train.planner.placement import grow, tighten
from tests.planner.trees import ragged, subsets, tp_groups_are_whole

LAYOUTS = st.sampled_from([Layout(2), Layout(2), Layout(2, pp=4), Layout(2, tp=4)])


def choices(tree, nodes, count, layout):
    """Each set of so many nodes that makes whole TP groups, in an order in which it does."""
    ordered = sorted(nodes, key=tree.order.__getitem__)
    return [each for each in combinations(ordered, count) if tp_groups_are_whole(Placement(tree, each), layout)]


def scattered(data, tree, layout):
    """Any gang, as repairs may have left it, and some of the other nodes."""
    size = data.draw(st.sampled_from(layout.templates(1, 4)))
    assume(gangs := choices(tree, tree.nodes, size, layout))
    gang = data.draw(st.sampled_from(gangs))
    assume(rest := tree.nodes.keys() - set(gang))
    return Placement(tree, gang), data.draw(subsets(rest))


@settings(max_examples=200)
@given(ragged(11, least=7), LAYOUTS, st.sampled_from([1, 1, 2, 2, 4, 0]), st.data())
def test_a_gang_grows_as_much_as_it_can_at_the_lowest_level_and_keeps_its_ranks(tree, layout, more, data):
    gang, free = scattered(data, tree, layout)
    size, cluster = len(gang.nodes), Cluster(tree, free)
    found = grow(cluster, gang, layout, size + more)
    added = (each for n in layout.templates(size + 1, size + more) for each in choices(tree, free, n - size, layout))
    best = min(((-len(each), Placement(tree, gang.nodes + each).level) for each in added), default=None)
    assert (found and (size - len(found.nodes), found.level)) == best
    if found:
        assert found.nodes[:size] == gang.nodes and len(free.intersection(found.nodes)) == len(found.nodes) - size
        assert tp_groups_are_whole(found, layout) and cluster.free == free


@settings(max_examples=200)
@given(ragged(9, least=4), LAYOUTS, st.data())
def test_a_gang_tightens_to_the_lowest_level_with_the_fewest_nodes_replaced(tree, layout, data):
    gang, free = scattered(data, tree, layout)
    found = tighten(Cluster(tree, free), gang, layout)
    others = choices(tree, free | set(gang.nodes), len(gang.nodes), layout)
    level, replaced = min((Placement(tree, each).level, len(free.intersection(each))) for each in others)
    assert (found and (found.level, len(free.intersection(found.nodes)))) == (
        (level, replaced) if level < gang.level else None
    )
    if found:
        assert all(new == old or new in free for old, new in zip(gang.nodes, found.nodes, strict=True))
        assert len(set(found.nodes)) == len(gang.nodes) and tp_groups_are_whole(found, layout)
