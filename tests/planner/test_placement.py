from hypothesis import given
from hypothesis import strategies as st

from phalanx_train.planner import place, replan, replica_holders
from phalanx_train.topology import Node, Tree

trees = st.dictionaries(st.from_regex(r"[ab][0-9]{0,2}", fullmatch=True), st.integers(1, 2), min_size=1).map(
    lambda slots: Tree(Node(name, count) for name, count in slots.items())
)


def subsets(names):
    return st.sets(st.sampled_from(sorted(names)))


def test_nodes_are_ranked_by_position_and_then_in_natural_order():
    tree = Tree([Node("node66", 1), Node("node7", 1), Node("z", 1, position=0), Node("spare", 1, position=9)])
    assert place(tree, tree.nodes, 3, 4) == ("z", "node7", "node66")


@given(trees, st.integers(1, 4), st.integers(0, 3), st.data())
def test_a_gang_is_as_large_as_the_free_nodes_allow_whatever_the_order_they_came_in(tree, least, more, data):
    free = data.draw(subsets(tree.nodes))
    gang = place(tree, free, least, least + more)
    if len(free) < least:
        assert gang is None
    else:
        assert len(set(gang)) == len(gang) == min(len(free), least + more)
        assert set(gang) <= free
    assert gang == place(Tree(data.draw(st.permutations(list(tree.nodes.values())))), free, least, least + more)


@given(trees, st.data())
def test_a_repair_moves_no_survivor_and_fails_only_for_lack_of_a_fitting_spare(tree, data):
    gang = tuple(data.draw(st.lists(st.sampled_from(list(tree.nodes)), min_size=1, unique=True)))
    lost, free = data.draw(subsets(gang)), data.draw(subsets(tree.nodes))
    repaired = replan(tree, gang, lost, free, len(gang), data.draw(subsets(tree.nodes)))

    def sized(names, slots):
        return sum(tree.nodes[name].slots == slots for name in names)

    assert (repaired is not None) == all(sized(free - set(gang), slots) >= sized(lost, slots) for slots in (1, 2))
    if repaired:
        assert len(set(repaired)) == len(gang)
        for before, after in zip(gang, repaired, strict=True):
            assert after in free - set(gang) if before in lost else after == before
            assert tree.nodes[after].slots == tree.nodes[before].slots


def test_a_warm_spare_goes_before_a_cold_one():
    tree = Tree(Node(name, 1) for name in "abcd")
    assert replan(tree, ("a", "b"), {"a"}, "cd", 2, preferred={"d"}) == ("d", "b")


@given(st.integers(1, 9), st.integers(1, 4))
def test_every_node_holds_as_many_replicas_as_it_sends_and_none_of_its_own(size, copies):
    holders = [replica_holders(range(size), owner, copies) for owner in range(size)]
    others = min(copies, size) - 1
    assert all(len(set(each) - {owner}) == others for owner, each in enumerate(holders))
    assert all(sum(node in each for each in holders) == others for node in range(size))
