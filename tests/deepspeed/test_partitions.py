"""The arithmetic of a resize, against ZeRO's way of cutting done on real lists."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from phalanx_train.shards.partitions import Partitioning, Placement


def cut(values, ranks, alignment):
    values = values + [None] * (-len(values) % alignment)
    size = len(values) // ranks
    return [values[rank * size : (rank + 1) * size] for rank in range(ranks)]


def partitioned(stage, sizes, ranks):
    """A partitioning of one group, and each rank's master, whose elements name themselves."""
    parameters = [[(index, at) for at in range(size)] for index, size in enumerate(sizes)]
    if stage == 3:
        parts = [cut(each, ranks, ranks) for each in parameters]
        masters = [[element for each in parts for element in each[rank]] for rank in range(ranks)]
        lengths = [len(each[0]) for each in parts]
    else:
        masters, lengths = cut([element for each in parameters for element in each], ranks, 2 * ranks), sizes
    offsets = itertools.accumulate(lengths, initial=0)
    places = {str(index): Placement((size,), "float", 0, next(offsets)) for index, size in enumerate(sizes)}
    return Partitioning(stage, ranks, [len(masters[0])], places), masters


@given(st.sampled_from([2, 3]), st.lists(st.integers(0, 20), min_size=1, max_size=5), *[st.integers(1, 7)] * 2)
def test_the_moves_fill_each_new_master_and_read_no_rank_in_vain(stage, sizes, before, after):
    (saved, sources), (live, wanted) = partitioned(stage, sizes, before), partitioned(stage, sizes, after)
    for rank in range(after):
        master = [None] * live.sizes[0]
        for holder, moves in live.moves(saved, rank).items():
            for move in moves:
                assert sources[holder][move.source]
                master[move.target] = sources[holder][move.source]
        assert master == wanted[rank]
