"""Reads a checkpoint's entries into the state dict that `dcp.load` was given, however the saved ranks had them."""

import keyword
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    DefaultLoadPlanner,
    LoadPlan,
    Metadata,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.metadata import TensorProperties
from torch.distributed.checkpoint.planner import LoadItemType

from phalanx_train.compat.modules import map_leaves
from phalanx_train.dcp import entries
from phalanx_train.dcp.entries import Keys
from phalanx_train.shards.gather import ChunkRequest, SavedTensor, Shard, find_mismatch, gather
from phalanx_train.shards.layout import OWN, ChunkMetadata
from phalanx_train.util.garbage import uncollected
from phalanx_train.worker.contents.structure import mismatch
from phalanx_train.worker.contents.tensors import fill, is_writable
from phalanx_train.worker.restore.reader import CheckpointReader


class _Entry(NamedTuple):
    rank: int  # the first saved rank that was found to have it
    keys: Keys
    outline: Any  # a `SavedTensor`, or a value with those in its tensors' places
    is_pickled: bool


class SavedEntries:
    """The entries of the checkpoint to resume from, by DCP's names.

    A rank takes each from its home shard. Other shards are fetched only for what that lacks.
    """

    def __init__(self, reader: CheckpointReader) -> None:
        self.reader = reader
        self.own = map_leaves(torch.Tensor, torch.clone, reader.home.own)  # a generator takes no view as its state
        if "dcp" not in self.own:
            raise mismatch("it was saved by a State, and the script uses phalanx_train.dcp")
        self.step: int = self.own["step"]
        self._ranks = list(dict.fromkeys([reader.home_rank, *reader.others, *range(reader.ranks)]))
        self._unindexed = deque(self._ranks)
        self._entries: dict[str, _Entry] = {}
        self._requested: set[str] = set()
        self._index_next()

    def find(self, name: str) -> _Entry | None:
        """The entry of this name; None if no rank saved one."""
        while name not in self._entries and self._unindexed:
            self._index_next()
        return self._entries.get(name)

    def metadata(self) -> Metadata:
        """DCP's description of the checkpoint."""
        described = _Descriptions(self)
        described.update({name: _describe(entry) for name, entry in self._entries.items()})
        return Metadata(described)

    def first_unread(self, names: Iterable[str]) -> str | None:
        """The first entry that no load has filled, of the objects that were loaded or else of these names.

        Of the latter only tensors count, and no scalars, since a script may save its step or its loss for the record.
        """
        loaded = {self._entries[name].keys[0] for name in self._requested & self._entries.keys()}
        saved_again = set(names)
        for name, entry in self._entries.items():
            if name not in self._requested:
                is_part = entry.rank == self.reader.home_rank and entry.keys[0] in loaded
                is_tensor = isinstance(entry.outline, SavedTensor) and entry.outline.whole.shape
                if is_part or (is_tensor and name in saved_again):
                    return name
        return None

    @uncollected()
    @torch.no_grad()
    def read(self, plan: LoadPlan, planner: DefaultLoadPlanner, is_restart: bool) -> None:
        """Carry out DCP's plan. In a restart, also put back the values that the script's dicts had gained."""
        gained = self._gained(planner) if is_restart else []
        self._check_empty_dicts(planner.original_state_dict, gained)
        self._requested |= {*planner.state_dict, *gained}
        tensors: dict[int, list[tuple[str, ChunkRequest]]] = defaultdict(list)
        values: dict[int, list[str]] = defaultdict(list, {self.reader.home_rank: list(gained)})
        for item in plan.items:
            entry = self._entries[item.storage_index.fqn]
            if item.type is LoadItemType.BYTE_IO:
                values[entry.rank].append(item.storage_index.fqn)
            else:
                piece = ChunkMetadata(tuple(item.storage_offsets), tuple(item.lengths))
                tensors[entry.rank].append((entry.outline.path, ChunkRequest(piece, planner.resolve_tensor(item))))
        if self.reader.resized:
            self._check_replicas({path for path, _ in tensors.get(self.reader.home_rank, ())})
        for rank in sorted(tensors.keys() | values.keys()):
            shard = self._shard(rank)
            self._gather(tensors[rank], rank, shard)
            state = self._values(rank, shard, values[rank]) if values[rank] else {}
            for name in values[rank]:
                self._put(name, state[name], planner)

    def _gained(self, planner: DefaultLoadPlanner) -> list[str]:
        """The values that DCP would pass over, since the dicts that it is given have no such keys yet.

        A key that is no identifier may not have been a string, and bytes may be what the script would unpickle.
        """
        return [
            name
            for name, (rank, (*outer, last), outline, is_pickled) in self._entries.items()
            if name not in planner.state_dict and rank == self.reader.home_rank and outer
            if not (is_pickled or isinstance(outline, bytes))
            if all(each.whole.shards is None for each in _tensors_in(outline))
            if str(last).isidentifier() and not keyword.iskeyword(str(last))
            if isinstance(container := _at(planner.original_state_dict, outer), dict) and last not in container
        ]

    def _index_next(self) -> None:
        rank = self._unindexed.popleft()
        outline = self._shard(rank).outline()
        pickled = set(outline.pop(OWN)["dcp"]["pickled"])
        for keys, value in entries.walk(outline):
            name = entries.name_of(keys)
            self._entries.setdefault(name, _Entry(rank, keys, value, name in pickled))

    def _shard(self, rank: int) -> Shard:
        return self.reader.home if rank == self.reader.home_rank else self.reader.shard(rank)

    def _gather(self, requests: list[tuple[str, ChunkRequest]], rank: int, shard: Shard) -> None:
        """Fill the requests. `gather` takes one for each path, and a tensor that had two names is asked for twice."""
        rounds: list[dict[str, ChunkRequest]] = []
        for path, request in requests:
            if (wants := next((each for each in rounds if path not in each), None)) is None:
                rounds.append(wants := {})
            wants[path] = request
        for wants in rounds:
            gather(wants, shard, [each for each in self._ranks if each != rank], self.reader)

    def _values(self, rank: int, shard: Shard, names: list[str]) -> dict[str, Any]:
        """A shard's entries by name. Of those that are plain tensors, only the ones with these names are read."""
        outlines = (entry.outline for entry in self._entries.values() if entry.rank == rank)
        others = [outline for outline in outlines if not isinstance(outline, SavedTensor)]
        inner = set(_tensors_in(others + [self._entries[name].outline for name in names]))
        if sharded := [path for path, whole in inner if whole.shards is not None]:
            raise mismatch(f"{min(sharded)} is a DTensor where DCP does not look for one; keep it in dicts and lists")
        found = {path: whole.empty(whole.device) for path, whole in inner}
        requests = [(path, ChunkRequest(ChunkMetadata.of(whole), found[path])) for path, whole in inner]
        self._gather(requests, rank, shard)
        state = shard.state(dict.fromkeys(shard.layout.tensors) | shard.views | found, _no_function)
        return {entries.name_of(keys): value for keys, value in entries.walk(state)}

    def _put(self, name: str, value: Any, planner: DefaultLoadPlanner) -> None:
        """Put a value in the script's state dict. DCP's own way to do that takes a pickle."""
        live: Any = planner.state_dict.get(name)
        if self._entries[name].is_pickled:
            value = entries.pickled_again(name, value)
        elif entries.is_pickle(value) or (entries.is_pickle(live) and isinstance(value, bytes)):
            raise mismatch(f"{name} is stored as bytes that the script would unpickle, which Phalanx never writes")
        if _can_fill(live, value):
            fill(live, value)
            return
        *outer, last = planner.mappings.get(name, self._entries[name].keys)
        container = _at(planner.original_state_dict, outer)
        container[_real_key(container, last)] = value

    def _check_empty_dicts(self, state_dict: Mapping[str, Any], gained: list[str]) -> None:
        """Refuse an empty dict where the checkpoint has entries, which DCP would leave empty without a word."""
        for keys in _empty_dicts(state_dict):
            prefix = entries.name_of(keys) + "."
            if lost := next((name for name in self._entries if name.startswith(prefix) and name not in gained), None):
                raise mismatch(
                    f"it has {lost}, and dcp.load fills only the entries that it is given, of which {prefix[:-1]} has "
                    "none. For an optimizer, get_optimizer_state_dict makes them"
                )

    def _check_replicas(self, paths: set[str]) -> None:
        """Refuse a resize if weights differ between data-parallel ranks, since one part would be taken for all."""
        reader = self.reader
        weights = paths.intersection(self.own["dcp"]["parameters"])
        peers = (rank for rank in reader.peers[::-1] if weights <= reader.layout(rank).tensors.keys())
        if found := find_mismatch(weights, reader.home, peers, reader, reader.stage_size):
            raise mismatch(
                f"{found[0]} differs between data-parallel ranks, so it loads only at the world size that saved it"
            )


class _Descriptions(dict[str, TensorStorageMetadata | BytesStorageMetadata]):
    """DCP's metadata by name, which looks in further shards when it is asked for a name that it lacks."""

    def __init__(self, saved: SavedEntries) -> None:
        self._saved = saved

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self._saved.find(name) is not None

    def __missing__(self, name: str) -> TensorStorageMetadata | BytesStorageMetadata:
        if (entry := self._saved.find(name)) is None:
            raise KeyError(name)
        return _describe(entry)


def _describe(entry: _Entry) -> TensorStorageMetadata | BytesStorageMetadata:
    """A tensor is described as one chunk, so that DCP asks once for each part that the script has of it."""
    if not isinstance(entry.outline, SavedTensor):
        return BytesStorageMetadata()
    whole = entry.outline.whole
    size = torch.Size(whole.shape)
    chunk = ChunkStorageMetadata(torch.Size([0] * len(size)), size)
    return TensorStorageMetadata(TensorProperties(whole.torch_dtype), size, [chunk])


def _tensors_in(outline: Any) -> Iterator[SavedTensor]:
    if isinstance(outline, SavedTensor):
        yield outline
    elif isinstance(outline, dict | list | tuple | deque):
        for each in outline.values() if isinstance(outline, dict) else outline:
            yield from _tensors_in(each)


def _empty_dicts(value: Any, keys: Keys = ()) -> Iterator[Keys]:
    if isinstance(value, Mapping):
        if keys and not value:
            yield keys
        for key, item in value.items():
            yield from _empty_dicts(item, (*keys, key))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _empty_dicts(item, (*keys, index))


def _can_fill(live: Any, value: Any) -> bool:
    """Whether a tensor that was stored in parts goes into the script's own, as DCP would have it."""
    if not (isinstance(live, torch.Tensor) and isinstance(value, torch.Tensor)):
        return False
    if hasattr(live, "__tensor_flatten__"):
        return type(live) is type(value)
    return live.dtype is value.dtype is torch.complex128 and live.shape == value.shape and is_writable(live)


def _at(container: Any, keys: Iterable[str | int]) -> Any:
    """What DCP's keys lead to in the script's state dict; None if nothing."""
    for key in keys:
        if isinstance(container, Mapping):
            container = container.get(_real_key(container, key))
        elif isinstance(container, list) and isinstance(key, int) and key < len(container):
            container = container[key]
        else:
            return None
    return container


def _real_key(container: Any, key: str | int) -> Any:
    """The key for which DCP has `key`: it makes a string of each of a dict's."""
    if isinstance(container, Mapping) and key not in container:
        return next((each for each in container if str(each) == key), key)
    return key


def _no_function(path: str, name: str) -> object:
    raise mismatch(f"{path} is the function {name.replace(':', '.')}, which no checkpoint holds")
