"""The shard format: one rank's part of a checkpoint, as a safetensors file.

Beside the rank's pieces of tensors, the file has the tensor `__tree__` (a length, the encoded
non-tensor state, and padding) and, in its metadata, each tensor's global shape and each piece's offset.
The header depends on shapes alone, so it is built once and not at every snapshot.
"""

import math
import struct
from collections.abc import Mapping
from typing import Annotated

import msgspec
import torch
from msgspec import Meta, Struct

from phalanx_train.compat import dtensors
from phalanx_train.errors import StateError
from phalanx_train.shards.buffer import MAX_HEADER_BYTES, MAX_SHARD_BYTES
from phalanx_train.util.garbage import uncollected

FORMAT = 2
OWN = "__phalanx__"  # the entry of the state that is not the script's

_TREE = "__tree__"
_LENGTH = struct.Struct("<Q")
_ALIGNMENT = 64
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


class TensorMetadata(Struct, frozen=True, omit_defaults=True, gc=False):
    """A tensor of the state, of which a shard has all, one block, or nothing."""

    dtype: str
    shape: tuple[int, ...]
    order: tuple[int, ...] | None = None  # of its dimensions in memory, if not the usual one
    device: str = "cpu"  # the kind only: the node that restores it numbers its own
    group: int | None = None  # if it is stored once for a data-parallel group: which
    shards: dtensors.Shards | None = None  # if it was a DTensor
    team: tuple[int, int] | None = None  # if several ranks hold it between them: the first, and how many

    @classmethod
    def of(
        cls, path: str, tensor: torch.Tensor, group: int | None = None, team: tuple[int, int] | None = None
    ) -> "TensorMetadata":
        """Describe a tensor. Raises `StateError`, which names `path`, if it cannot be saved."""
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_meta or tensor.dtype not in _NAMES:
            kind = "nested" if tensor.is_nested else f"{tensor.layout}, {tensor.dtype}, on {tensor.device}"
            raise StateError(f"State cannot save the tensor {path} ({kind}): safetensors has no form for it")
        if dtensors.is_dtensor(tensor):
            try:
                shards = dtensors.shards_of(tensor)
            except ValueError as error:
                raise StateError(f"State cannot save {path}, which is {error}") from None
            return cls(
                _NAMES[tensor.dtype],
                tuple(tensor.shape),
                None,
                tensor.device.type,
                None,
                shards,
                dtensors.team_of(tensor),
            )
        order = None if tensor.is_contiguous() else tuple(tensor.dim_order())
        return cls(_NAMES[tensor.dtype], tuple(tensor.shape), order, tensor.device.type, group, None, team)

    @property
    def torch_dtype(self) -> torch.dtype:
        """Its dtype as torch has it; `dtype` is safetensors' name."""
        return _DTYPES[self.dtype]

    @property
    def nbytes(self) -> int:
        """The size of the whole tensor."""
        return math.prod(self.shape) * self.torch_dtype.itemsize

    def empty(self, device: torch.device | str) -> torch.Tensor:
        """An uninitialized tensor with this shape, dtype and order in memory."""
        order = self.order or tuple(range(len(self.shape)))
        return torch.empty_permuted(self.shape, order, dtype=self.torch_dtype, device=device)


class ChunkMetadata(Struct, frozen=True, gc=False):
    """A piece of a tensor: a block, by its offset and shape. `a & b` is the overlap of two, or None."""

    offset: tuple[int, ...]
    shape: tuple[int, ...]

    @classmethod
    def of(cls, whole: TensorMetadata, rows: range | None = None) -> "ChunkMetadata":
        """All of a tensor, or some of its rows."""
        if rows is None:
            return cls((0,) * len(whole.shape), whole.shape)
        return cls((rows.start,) + (0,) * len(whole.shape[1:]), (len(rows), *whole.shape[1:]))

    @classmethod
    def held_by(cls, tensor: torch.Tensor) -> "ChunkMetadata":
        """What this rank has of it: all, unless it is a DTensor."""
        offset = dtensors.offset_of(tensor) if dtensors.is_dtensor(tensor) else (0,) * tensor.dim()
        shape = tuple(dtensors.local(tensor).shape)
        return cls(offset, shape if len(shape) == len(offset) else offset)  # a rank outside the mesh has nothing

    @property
    def end(self) -> tuple[int, ...]:
        """The index just past it, in each dimension."""
        return tuple(start + size for start, size in zip(self.offset, self.shape, strict=True))

    def __and__(self, other: "ChunkMetadata") -> "ChunkMetadata | None":
        if self == other:
            return self if all(self.shape) else None
        offset, end = tuple(map(max, self.offset, other.offset)), map(min, self.end, other.end)
        shape = tuple(stop - start for start, stop in zip(offset, end, strict=True))
        return ChunkMetadata(offset, shape) if all(size > 0 for size in shape) else None

    def relative_to(self, outer: "ChunkMetadata") -> "ChunkMetadata":
        """The same block, with its offset counted from `outer`'s."""
        return ChunkMetadata(
            tuple(start - origin for start, origin in zip(self.offset, outer.offset, strict=True)), self.shape
        )

    def inside(self, outer: "ChunkMetadata") -> "ChunkMetadata":
        """The inverse of `relative_to`."""
        return ChunkMetadata(
            tuple(start + origin for start, origin in zip(self.offset, outer.offset, strict=True)), self.shape
        )

    def within(self, tensor: torch.Tensor) -> torch.Tensor:
        """This block of `tensor`, as a view."""
        if tensor.shape == self.shape:
            return tensor
        return tensor[tuple(map(slice, self.offset, self.end))]


class Grid(Struct, frozen=True):
    """The job's --tp and --pp."""

    tp: Annotated[int, Meta(gt=0)] = 1
    pp: Annotated[int, Meta(gt=0)] = 1


class _Entry(Struct, gc=False):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


class _Index(Struct):
    format: int
    grid: Grid
    tensors: dict[str, TensorMetadata]
    offsets: dict[str, tuple[int, ...]]


class ShardLayout:
    """Where everything is in a shard."""

    @uncollected()
    def __init__(
        self,
        tensors: Mapping[str, TensorMetadata],
        pieces: Mapping[str, ChunkMetadata],
        tree_room: int,
        grid: Grid | None = None,
        version: int = FORMAT,
    ) -> None:
        self.tensors = dict(tensors)
        self.pieces = dict(pieces)
        self.tree_room = tree_room
        self.version = version
        self.grid = grid or Grid()
        index = _Index(version, self.grid, self.tensors, {path: piece.offset for path, piece in pieces.items()})
        entries = {path: (tensors[path].dtype, piece.shape) for path, piece in pieces.items()}
        entries[_TREE] = "U8", (_LENGTH.size + tree_room,)
        self.header, self._spans = arrange(entries, {"phalanx": msgspec.json.encode(index).decode()})
        self.size = max(span.stop for span in self._spans.values())
        if len(self.header) > MAX_HEADER_BYTES or self.size > MAX_SHARD_BYTES:
            raise StateError(
                f"a rank's state takes {self.size} bytes with a header of {len(self.header)}; "
                f"the limits are {MAX_SHARD_BYTES} and {MAX_HEADER_BYTES}"
            )

    @classmethod
    def read(cls, shard: memoryview) -> "ShardLayout":
        """The layout of a whole shard. Raises `StateError` if its header or its size is wrong."""
        layout = cls.describe(shard)
        if layout.size != len(shard):
            raise StateError(f"the shard has {len(shard)} bytes, and its header describes {layout.size}")
        return layout

    @classmethod
    @uncollected()
    def describe(cls, shard: memoryview) -> "ShardLayout":
        """The layout, from the header alone. Raises `StateError` if that is not valid."""
        try:
            (length,) = _LENGTH.unpack_from(shard)
            if length > min(MAX_HEADER_BYTES, len(shard) - _LENGTH.size):
                raise ValueError(f"its header claims {length} bytes")
            fields = msgspec.json.decode(shard[_LENGTH.size : _LENGTH.size + length], type=dict[str, msgspec.Raw])
            metadata = msgspec.json.decode(fields.pop("__metadata__"), type=dict[str, str])["phalanx"]
            if (found := msgspec.json.decode(metadata, type=dict[str, object]).get("format")) not in range(
                1, FORMAT + 1
            ):
                raise StateError(f"the shard has format {found}, and this Phalanx reads up to {FORMAT}")
            index = msgspec.json.decode(metadata, type=_Index)
            entries = {path: msgspec.json.decode(raw, type=_Entry) for path, raw in fields.items()}
            pieces = {path: ChunkMetadata(offset, entries[path].shape) for path, offset in index.offsets.items()}
            layout = cls(index.tensors, pieces, entries[_TREE].shape[0] - _LENGTH.size, index.grid, index.format)
            if layout.header != shard[: len(layout.header)]:
                raise ValueError("its header does not describe its contents")
            for path, piece in pieces.items():
                bounds = zip(piece.offset, piece.end, index.tensors[path].shape, strict=True)
                if not all(0 <= start <= stop <= size for start, stop, size in bounds):
                    raise ValueError(f"its piece of {path} lies outside that tensor")
        except (ValueError, LookupError, RecursionError, struct.error) as error:
            raise StateError(f"the shard is not a Phalanx shard ({error!r})") from None
        return layout

    @uncollected()
    def views(self, shard: memoryview) -> dict[str, torch.Tensor]:
        """Each piece, as a tensor over the shard's own memory."""
        memory = torch.frombuffer(shard, dtype=torch.uint8)
        return {
            path: memory[self._spans[path]].view(self.tensors[path].torch_dtype).view(piece.shape)
            for path, piece in self.pieces.items()
        }

    def span(self, path: str) -> slice:
        """Where a piece is in the shard."""
        return self._spans[path]

    @property
    def tree_span(self) -> slice:
        """Where the non-tensor state is in the shard: its length in 8 bytes, its encoding, and padding."""
        return self._spans[_TREE]

    def write_frame(self, shard: memoryview, tree: bytes) -> None:
        """Write all but the pieces."""
        shard[: len(self.header)] = self.header
        shard[self._spans[_TREE]] = _LENGTH.pack(len(tree)) + tree.ljust(self.tree_room, b"\0")

    def tree(self, shard: memoryview) -> memoryview:
        """The shard's encoded non-tensor state."""
        room = shard[self._spans[_TREE]]
        return room[_LENGTH.size :][: _LENGTH.unpack_from(room)[0]]


def arrange(
    tensors: Mapping[str, tuple[str, tuple[int, ...]]], metadata: Mapping[str, str]
) -> tuple[bytes, dict[str, slice]]:
    """A safetensors header for tensors of these dtypes and shapes, and where in the file each one then is."""
    entries, end = {}, 0
    # safetensors allows no gaps, so the widest elements go first and each tensor is aligned.
    for name in sorted(tensors, key=lambda name: (-_DTYPES[tensors[name][0]].itemsize, name)):
        dtype, shape = tensors[name]
        start, end = end, end + math.prod(shape) * _DTYPES[dtype].itemsize
        entries[name] = _Entry(dtype, shape, (start, end))
    text = msgspec.json.encode({"__metadata__": metadata, **entries})
    text += b" " * (-(_LENGTH.size + len(text)) % _ALIGNMENT)
    header = _LENGTH.pack(len(text)) + text
    return header, {name: slice(*(len(header) + at for at in entry.data_offsets)) for name, entry in entries.items()}


def view_as(memory: torch.Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    """The first bytes of `memory` as a tensor."""
    return memory[: math.prod(shape) * dtype.itemsize].view(dtype).view(shape)


def split_rows(tensors: Mapping[str, TensorMetadata], ranks: int) -> list[dict[str, ChunkMetadata]]:
    """Split tensors that `ranks` ranks all have into even shares of whole rows, widest elements first."""
    shares: list[dict[str, ChunkMetadata]] = [{} for _ in range(ranks)]
    total, before = sum(whole.nbytes for whole in tensors.values()), 0
    for path in sorted(tensors, key=lambda path: (-tensors[path].torch_dtype.itemsize, path)):
        whole = tensors[path]
        row_bytes, row = whole.nbytes // whole.shape[0], 0
        while row < whole.shape[0]:
            rank = (before + row * row_bytes) * ranks // total  # a row goes to the share in which it starts
            share_end = -(-(rank + 1) * total // ranks)
            stop = min(whole.shape[0], -(-(share_end - before) // row_bytes))
            shares[rank][path] = ChunkMetadata.of(whole, range(row, stop))
            row = stop
        before += whole.nbytes
    return shares
