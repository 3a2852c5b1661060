"""Reads a cold checkpoint's shards a piece at a time, so that no whole shard is ever in memory."""

import functools
from array import array
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import xxhash

from phalanx_train.checkpoint.cold.store import ColdCheckpoint
from phalanx_train.errors import StateError
from phalanx_train.shards.buffer import MAX_HEADER_BYTES
from phalanx_train.shards.gather import Shard
from phalanx_train.shards.layout import OWN, ShardLayout

_BLOCK_BYTES = 64 << 10  # the least that is read, and checked, at a time
_PASS_BYTES = 32 << 20  # read at a time, to check a whole shard


class ColdShards:
    """The `Shards` of a cold checkpoint."""

    def __init__(self, checkpoint: ColdCheckpoint) -> None:
        self.checkpoint = checkpoint
        self._shards: dict[int, Shard] = {}
        self._layouts: dict[int, ShardLayout] = {}

    def shard(self, rank: int) -> Shard:
        """One rank's shard. The first call reads all of it, to check it."""
        if rank not in self._shards:
            self._shards[rank] = _ColdShard(_CheckedFile(self.checkpoint, rank))
            self._layouts[rank] = self._shards[rank].layout
        return self._shards[rank]

    def layout(self, rank: int) -> ShardLayout:
        """One rank's layout, from its header alone if that is valid."""
        if rank not in self._layouts:
            try:
                self._layouts[rank] = ShardLayout.describe(memoryview(self.checkpoint.header(rank)))
            except StateError:
                return self.shard(rank).layout
        return self._layouts[rank]


class _CheckedFile:
    """A shard's file, which has matched its checksum. Each block's own checksum is kept, to check later reads too."""

    def __init__(self, checkpoint: ColdCheckpoint, rank: int) -> None:
        self._checkpoint, self._rank = checkpoint, rank
        self.size = checkpoint.manifest.shards[rank].size
        self._checksums = array("Q")
        whole, buffer = xxhash.xxh3_64(), memoryview(bytearray(min(_PASS_BYTES, self.size)))
        for start in range(0, self.size, _PASS_BYTES):
            checkpoint.read(rank, start, part := buffer[: self.size - start])
            whole.update(part)
            self._checksums += _checksums(part)
        if whole.hexdigest() != checkpoint.manifest.shards[rank].xxh3:
            raise checkpoint.corruption(rank)

    def read(self, span: slice) -> torch.Tensor:
        """These bytes of the file."""
        if span.start == span.stop:
            return torch.empty(0, dtype=torch.uint8)
        first, last = span.start // _BLOCK_BYTES, (span.stop - 1) // _BLOCK_BYTES
        start, stop = first * _BLOCK_BYTES, min((last + 1) * _BLOCK_BYTES, self.size)
        blocks = torch.empty(stop - start, dtype=torch.uint8)
        self._checkpoint.read(self._rank, start, blocks.numpy().data)
        if _checksums(blocks.numpy().data) != self._checksums[first : last + 1]:
            raise self._checkpoint.corruption(self._rank)
        return blocks[span.start - start : span.stop - start]


class _Pieces(Mapping[str, torch.Tensor]):
    """A shard's pieces by path. Each is read when it is asked for, and is not kept."""

    def __init__(self, file: _CheckedFile, layout: ShardLayout) -> None:
        self._file, self._layout = file, layout

    def __getitem__(self, path: str) -> torch.Tensor:
        data = self._file.read(self._layout.span(path))
        return data.view(self._layout.tensors[path].torch_dtype).view(self._layout.pieces[path].shape)

    def __contains__(self, path: object) -> bool:
        return path in self._layout.pieces

    def __iter__(self) -> Iterator[str]:
        return iter(self._layout.pieces)

    def __len__(self) -> int:
        return len(self._layout.pieces)


class _ColdShard(Shard):
    """A shard that stays in its file."""

    def __init__(self, file: _CheckedFile) -> None:
        self._file = file
        length = int.from_bytes(file.read(slice(0, 8)).numpy().data, "little")
        header = file.read(slice(0, min(8 + length, MAX_HEADER_BYTES, file.size)))
        self.layout = ShardLayout.describe(header.numpy().data)
        if self.layout.size != file.size:
            raise StateError(f"the shard has {file.size} bytes, and its header describes {self.layout.size}")

    @functools.cached_property
    def views(self) -> Any:
        return _Pieces(self._file, self.layout)

    @functools.cached_property
    def own(self) -> Any:
        return self.outline().get(OWN, {})

    def _tree(self) -> memoryview:
        room = self._file.read(self.layout.tree_span).numpy().data
        return room[8:][: int.from_bytes(room[:8], "little")]


def _checksums(data: memoryview) -> "array[int]":
    blocks = (data[start : start + _BLOCK_BYTES] for start in range(0, len(data), _BLOCK_BYTES))
    return array("Q", map(xxhash.xxh3_64_intdigest, blocks))
