"""Weights that differ between two teams of ranks are found, however each team has split them among its shards."""

import pytest
import torch

from phalanx_train.compat import linux
from phalanx_train.shards.gather import Shard, find_mismatch
from phalanx_train.shards.layout import ChunkMetadata, ShardLayout, TensorMetadata


class Checkpoint:
    """Of one replicated tensor, on two teams of two ranks. Each rank has saved some `rows` of it."""

    def __init__(self, values, rows):
        self._shards = [_shard(values[rank // 2], (rank // 2 * 2, 2), each) for rank, each in enumerate(rows)]

    def shard(self, rank):
        return self._shards[rank]

    def layout(self, rank):
        return self._shards[rank].layout


def _shard(tensor, team, rows):
    whole = TensorMetadata("F32", tuple(tensor.shape), shards=(None,), team=team)
    layout = ShardLayout({"weight": whole}, {"weight": ChunkMetadata.of(whole, rows)} if rows else {}, 0)
    memory = memoryview(bytearray(layout.size))
    layout.write_frame(memory, b"")
    for path, view in layout.views(memory).items():
        view.copy_(layout.pieces[path].within(tensor))
    with open(linux.memfd_create("shard"), "wb") as file:
        file.write(memory)
        file.flush()
        return Shard(file.fileno())


ALL, NONE = range(4), range(0)
SPLITS = {
    "each has all": ([ALL] * 4, 3),
    "the home has none": ([NONE, ALL, NONE, ALL], 3),
    "the teams split it in different places": ([range(1), range(1, 4), range(3), range(3, 4)], 2),
    "only one team stores it once": ([range(2), range(2, 4), ALL, ALL], 3),
}


@pytest.mark.parametrize(("rows", "rival"), SPLITS.values(), ids=SPLITS)
def test_teams_are_compared_where_their_pieces_overlap(rows, rival):
    weight = torch.arange(8.0).view(4, 2)
    for other, expected in ((weight, None), (weight + 1, ("weight", rival))):
        saved = Checkpoint([weight, other], rows)
        assert find_mismatch(["weight"], saved.shard(0), [3, 2, 1], saved, 4) == expected
