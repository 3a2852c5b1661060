"""Writes a checkpoint, or one state dict of it, in the format of torch.distributed.checkpoint (DCP)."""

import dataclasses
import logging
import pickle
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

import torch
from torch.distributed.checkpoint import DefaultSavePlanner, FileSystemWriter, WriteItem

from phalanx_train.checkpoint.export.destination import Plan
from phalanx_train.checkpoint.export.shards import ColdShards
from phalanx_train.checkpoint.export.tensors import Source, Tensors
from phalanx_train.checkpoint.export.weights import Keys, Weights, checked_sources, is_tensor, models, plain, stages
from phalanx_train.errors import StateError, UsageError
from phalanx_train.shards.gather import SavedTensor
from phalanx_train.shards.kinds import Parts
from phalanx_train.shards.layout import OWN

log = logging.getLogger(__name__)

METADATA = ".metadata"
_FILES = r"\.metadata", r"__\d+_\d+\.distcp"


def plan_weights(weights: Weights, limit: int) -> Plan:
    """The export of one state dict, for `dcp.load(model.state_dict())`."""
    return _plan({key: _placeholder(weights.tensors, key) for key in weights.tensors.wholes}, weights.tensors, limit)


def plan_state(shards: ColdShards, ranks: Sequence[int], limit: int) -> Plan:
    """The export of all of the script's objects, under the keys that `dcp.save` would give them."""
    merged = _MergedState(shards)
    first = shards.shard(ranks[0])
    places, described = models(first), first.own.get("modules", {})
    # ZeRO gives each rank a slice of the optimizer under the same names, and one rank's would pass for the whole.
    engines = {name for name, each in first.outline().items() if isinstance(each, dict) and "partitioning" in each}
    merged.left_out += sorted(engines)
    for stage in stages(shards, ranks, places):
        checked = {keys: checked_sources(shards, stage, keys) for keys in places}
        given = {keys[0]: sources for keys, sources in checked.items() if len(keys) == 1 and keys[0] in described}
        merged.begin_stage()
        for index, rank in enumerate(stage):
            outline = shards.shard(rank).outline()
            if adapter := outline.get(OWN, {}).get("dcp"):
                outline = _with_lists(outline)
                merged.pickled.update(adapter["pickled"])
            for name in (OWN, *engines):
                outline.pop(name, None)
            for name in given.keys() & outline.keys():  # its tensors under their plain names, and any extra state
                extra = ((key, each) for key, each in outline[name].items() if not is_tensor(each))
                outline[name] = given[name] | {plain(key, described[name]["wrappers"]): each for key, each in extra}
            merged.add(outline, stage[index:] + stage[:index])
    if not merged.tensors.wholes:
        raise UsageError(f"{shards.checkpoint} has no tensors")
    if left_out := list(dict.fromkeys(merged.left_out)):
        more = f", and {len(left_out) - 5} more" if len(left_out) > 5 else ""
        log.warning("left out, since only the script can load them: %s%s", ", ".join(left_out[:5]), more)
    return _plan(merged.state, merged.tensors, limit)


class _MergedState:
    """The ranks' states as one. As in `dcp.save`, what several ranks have under one key is taken from one of them."""

    def __init__(self, shards: ColdShards) -> None:
        self.state: dict[Any, Any] = {}
        self.tensors = Tensors(shards)
        self.left_out: list[str] = []
        self.pickled: set[str] = set()  # the names of what a script gave to `phalanx_train.dcp` as pickled bytes
        self._shards = shards
        self._in_stage: set[str] = set()

    def begin_stage(self) -> None:
        """The ranks that are added from now on are another pipeline stage's."""
        self._in_stage.clear()

    def add(self, outline: Mapping[str, Any], ranks: tuple[int, ...]) -> None:
        """Add what the first of `ranks` has, and the earlier ranks had not."""
        self._merge(self.state, outline, (), ranks)

    def _merge(self, old: Any, new: Any, keys: Keys, ranks: tuple[int, ...]) -> Any:
        """`old` with what `new` adds to it. It descends where DCP does: into dicts, and lists of tensors or dicts."""
        name = ".".join(map(str, keys))
        if isinstance(new, SavedTensor | Source):
            if name not in self._in_stage:
                self._in_stage.add(name)
                self.tensors.add(name, new if isinstance(new, Source) else Source(ranks, *new))
            return _placeholder(self.tensors, name) if old is _ABSENT else old
        if isinstance(new, dict) and (is_tensor(new) or not isinstance(new, Parts)):
            old = {} if old is _ABSENT else old
            for key, item in new.items() if isinstance(old, dict) else ():
                if (value := self._merge(old.get(key, _ABSENT), item, (*keys, key), ranks)) is not _ABSENT:
                    old[key] = value
            return old
        if isinstance(new, list) and _is_branch(new):
            old = [] if old is _ABSENT else old
            for index, item in enumerate(new) if isinstance(old, list) else ():
                value = self._merge(old[index] if index < len(old) else _ABSENT, item, (*keys, index), ranks)
                old[index : index + 1] = [None if value is _ABSENT else value]
            return old
        if old is not _ABSENT:
            return old
        try:
            value = self._value(new, ranks)
            return pickle.dumps(value[0]) if name in self.pickled else value
        except _NeedsScript:
            self.left_out.append(name)
            return _ABSENT

    def _value(self, value: Any, ranks: tuple[int, ...]) -> Any:
        """A value that DCP saves as one object, with its tensors read."""
        if isinstance(value, SavedTensor):
            (single := Tensors(self._shards)).add("", Source(ranks, *value))
            return single.read([""])[""]
        if isinstance(value, Parts):
            if value.kind == "path":
                return PurePath(value["value"]) if "Pure" in value.name else Path(value["value"])
            raise _NeedsScript
        if isinstance(value, dict):
            for key, item in value.items():
                value[key] = self._value(item, ranks)
        elif isinstance(value, deque):
            return deque((self._value(item, ranks) for item in value), value.maxlen)
        elif type(value) in (list, tuple, set, frozenset):
            return type(value)(self._value(item, ranks) for item in value)
        return value


class _NeedsScript(Exception):
    """A function, or an instance of a class that the export does not import."""


_ABSENT = object()


def _with_lists(value: Any) -> Any:
    """An outline of `phalanx_train.dcp`, with the lists that it stores as dicts by index."""
    if type(value) is not dict:
        return value
    inner = {key: item if key == OWN else _with_lists(item) for key, item in value.items()}
    if inner.keys() == set(range(len(inner))) and _is_branch(items := [inner[index] for index in sorted(inner)]):
        return items
    return inner


def _is_branch(items: list[Any]) -> bool:
    dicts = (each for each in items if isinstance(each, dict) and not isinstance(each, Parts))
    lists = (each for each in items if isinstance(each, list) and _is_branch(each))
    return any(map(is_tensor, items)) or any(True for _ in (*dicts, *lists))


class _Planner(DefaultSavePlanner):
    """Plans with tensors that have no memory, and writes those that are `joined` in their place."""

    joined: Mapping[str, torch.Tensor]

    def resolve_data(self, write_item: WriteItem) -> Any:
        name = write_item.index.fqn
        return self.joined[name] if name in self.joined else super().resolve_data(write_item)


def _plan(state: dict[str, Any], tensors: Tensors, limit: int) -> Plan:
    """Each file is written as if by a rank of its own, since `dcp.save` holds all of a rank's tensors at once."""
    groups, planner = tensors.split(limit), _Planner(flatten_sharded_tensors=False)
    try:
        planner.set_up_planner(state, is_coordinator=True)
    except ValueError as error:
        raise StateError(f"DCP cannot name what this checkpoint holds ({error}); choose a part with --module") from None
    (whole,), metadata = planner.create_global_plan([planner.create_local_plan()])
    files = {key: index for index, keys in enumerate(groups) for key in keys}
    items: list[list[WriteItem]] = [[] for _ in groups]
    for item in whole.items:
        items[files.get(item.index.fqn, 0)].append(item)

    def write(folder: Path) -> None:
        writer = FileSystemWriter(folder, sync_files=False, per_thread_copy_ahead=0)  # which keeps it off the GPU
        writer.set_up_storage_writer(True)
        plans = writer.prepare_global_plan([dataclasses.replace(whole, items=each) for each in items])
        results = []
        for plan, keys in zip(plans, groups, strict=True):
            planner.joined = tensors.read(keys)
            try:
                results.append(writer.write_data(plan, planner).wait())
            except RuntimeError as error:  # as `torch.save` reports a full disk
                raise OSError(str(error.__context__ or error)) from None
            planner.joined = {}
        writer.finish(metadata, results)

    names = [f"__{index}_0.distcp" for index in range(len(groups))]
    return Plan([*names, METADATA], METADATA, len(tensors.wholes), write, _FILES)


def _placeholder(tensors: Tensors, key: str) -> torch.Tensor:
    return torch.empty(tensors.wholes[key].shape, dtype=tensors.wholes[key].torch_dtype, device="meta")
