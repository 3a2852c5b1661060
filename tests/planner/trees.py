from hypothesis import strategies as st

from phalanx_train.topology import Node, Tree

_places = st.tuples(
    st.lists(st.sampled_from("xy"), max_size=3).map(tuple), st.sampled_from([None, None, "p", "q", "r"])
)


def ragged(most=9, slots=2, least=1):
    """Small trees of uneven depth, in which some nodes share NVLink domains."""
    return st.lists(_places, min_size=least, max_size=most).map(
        lambda places: Tree(Node(f"n{i}", slots, path=path, nvlink=nvlink) for i, (path, nvlink) in enumerate(places))
    )


def subsets(names):
    """Most of the names, as a rule."""
    names = sorted(names)
    return st.sets(st.sampled_from(names), max_size=len(names) // 2).map(set(names).difference)


def racks(count, size, slots=8, nvlink=False, per_pod=2):
    """Nodes a0, a1, ... in the first rack, b0, ... in the second."""
    return Tree(
        Node(f"{rack}{index}", slots, path=(f"pod{number // per_pod}", rack), nvlink=rack if nvlink else None)
        for number, rack in enumerate("abcdefgh"[:count])
        for index in range(size)
    )


def tp_groups_are_whole(placement, layout):
    nodes = placement.tree.nodes
    for group in dict(layout.groups(len(placement.nodes) * layout.slots))["tp"]:
        hosts = {placement.nodes[rank // layout.slots] for rank in group}
        if len({nodes[host].nvlink or (host,) for host in hosts}) > 1:
            return False
    return True
