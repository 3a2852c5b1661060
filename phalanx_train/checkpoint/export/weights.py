"""Finds a model's state dict in a checkpoint, and the names that its tensors have outside of any wrapper."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from phalanx_train.checkpoint.export.shards import ColdShards
from phalanx_train.checkpoint.export.tensors import Source, Tensors
from phalanx_train.errors import StateError, UsageError
from phalanx_train.shards.gather import SavedTensor, Shard, find_mismatch
from phalanx_train.shards.kinds import TENSOR_KINDS, Parts
from phalanx_train.shards.layout import OWN

TOP = "."  # the name of the checkpoint's own dict, in which torchtitan puts the model's tensors
_LISTED = 12  # of the names in an error

# What torch.compile and activation checkpointing add to the names.
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module)\.")
# The buffers that are known by their names, in a state dict whose module the checkpoint does not describe.
_STATISTICS = {"running_mean", "running_var", "num_batches_tracked"}

Keys = tuple[Any, ...]


class Weights(NamedTuple):
    """One state dict of a checkpoint."""

    name: str
    tensors: Tensors
    description: Mapping[str, Any]  # see `worker/contents/descriptions.py`; empty if the checkpoint has none


def select_weights(shards: ColdShards, ranks: Sequence[int], name: str | None) -> Weights:
    """The state dict that `--module` names, or else the only model's. Refuses weights that differ between replicas."""
    first = shards.shard(ranks[0])
    keys = _choose(first, name, str(shards.checkpoint))
    tensors = Tensors(shards)
    for stage in stages(shards, ranks, [keys]):
        for key, source in checked_sources(shards, stage, keys).items():
            tensors.add(key, source)
    if not tensors.wholes:
        raise UsageError(f"{name_of(keys)} has no tensors in {shards.checkpoint}")
    return Weights(name_of(keys), tensors, _description(first, keys))


def models(shard: Shard) -> list[Keys]:
    """The keys that lead to each model's state dict: those that the checkpoint describes, or else that look so."""
    if trained := _trained(shard):
        return list(_guessed(shard.outline(), (), lambda item: isinstance(item, SavedTensor) and item.path in trained))
    return _described(shard) or list(_guessed(shard.outline()))


def stages(shards: ColdShards, ranks: Sequence[int], places: Iterable[Keys]) -> list[tuple[int, ...]]:
    """The ranks, by pipeline stage. Ranks that hold other layers are another stage, whether or not --pp said so."""
    prefixes, at_top = tuple(f"{name_of(keys)}/" for keys in places), () in places
    found = defaultdict(list)
    for rank in ranks:
        layout = shards.layout(rank)
        paths = frozenset(path for path in layout.tensors if path.startswith(prefixes) or (at_top and "/" not in path))
        found[rank * layout.grid.pp // len(shards.checkpoint.manifest.shards), paths].append(rank)
    return list(map(tuple, found.values()))


def checked_sources(shards: ColdShards, stage: tuple[int, ...], keys: Keys) -> dict[str, Source]:
    """One stage's tensors in a state dict, by their plain names, once its replicas are found to agree."""
    home = shards.shard(stage[0])
    description = _description(home, keys)
    saved = dict(_tensors(_at(home.outline(), keys), nested=bool(keys) and not description))
    buffers = description.get("buffers", [key for key in saved if key.rpartition(".")[2] in _STATISTICS])
    paths = [saved[key].path for key in saved.keys() - set(buffers)]
    paths = sorted(_trained(home).intersection(paths)) or paths
    if found := find_mismatch(paths, home, stage[:0:-1], shards, len(stage)):
        raise StateError(f"{found[0]} differs between ranks {stage[0]} and {found[1]}; choose one with --ranks")
    sources = {key: Source(stage, *each) for key, each in saved.items()}
    for key, (path, shape) in (description.get("partitioned") or {}).items():
        sources[key] = Source(stage, path, replace(home.layout.tensors[path], shape=tuple(shape)), is_partitioned=True)
    wrappers = description.get("wrappers", [""] if all(key.startswith("module.") for key in map(plain, saved)) else [])
    renamed = {plain(key, wrappers): source for key, source in sources.items()}
    if len(renamed) < len(sources):
        raise StateError(f"{name_of(keys)} has tensors whose names differ only in a wrapper's prefix")
    return renamed


def plain(key: str, wrappers: Iterable[str] = ()) -> str:
    """A key without what torch.compile, activation checkpointing and the DDP wrappers at these prefixes add."""
    key = _WRAPPERS.sub("", key)
    for prefix in sorted((_WRAPPERS.sub("", each) for each in wrappers), key=len, reverse=True):
        if key.startswith(f"{prefix}module."):
            key = prefix + key.removeprefix(f"{prefix}module.")
    return key


def name_of(keys: Keys) -> str:
    """The name by which `--module` selects what these keys lead to."""
    return "/".join(map(str, keys)) or TOP


def _choose(shard: Shard, name: str | None, checkpoint: str) -> Keys:
    outline, known = shard.outline(), models(shard)
    if name is None:
        chosen = [keys for keys in known if len(keys) == 1 and _description(shard, keys)] or known
        if len(chosen) == 1:
            return chosen[0]
    elif (keys := _find(outline, name)) is not None and not is_tensor(container := _at(outline, keys)):
        within = [each for each in known if each[: len(keys)] == keys] or list(_guessed(container, keys))
        if keys in within or any(_tensors(container, nested=False)):
            return keys
        if len(within) == 1:  # a Stateful that has a model and its optimizer
            return within[0]
        if any(_tensors(container, nested=bool(keys))):
            return keys
    names = list(dict.fromkeys(map(name_of, (*known, *_guessed(outline)))))
    listing = ", ".join(names[:_LISTED]) + (", ..." if len(names) > _LISTED else "")
    raise UsageError(f"--module must name one of the modules in {checkpoint}: {listing or 'it has none'}")


def _described(shard: Shard) -> list[Keys]:
    return [tuple(each.get("keys", [name])) for name, each in shard.own.get("modules", {}).items()]


def _description(shard: Shard, keys: Keys) -> Mapping[str, Any]:
    description: Mapping[str, Any] = shard.own.get("modules", {}).get(name_of(keys), {})
    return description


def _trained(shard: Shard) -> set[str]:
    """The paths of the trained tensors, which only a checkpoint of `phalanx_train.dcp` lists."""
    return set(shard.own.get("dcp", {}).get("parameters", ()))


def _guessed(container: Any, keys: Keys = (), is_weight: Callable[[object], bool] | None = None) -> Iterator[Keys]:
    """The outermost dicts that have weights by name: by default, tensors of floats that are no scalars.

    It does not look into an optimizer's state.
    """
    if _is_optimizer(container):
        return
    items = _items(container)
    if any(isinstance(key, str) and (is_weight or _is_weight)(item) for key, item in items):
        yield keys
        if keys:
            return
    for key, item in items:
        if key != OWN:
            yield from _guessed(item, (*keys, key), is_weight)


def _tensors(container: Any, nested: bool, prefix: str = "") -> Iterator[tuple[str, SavedTensor]]:
    """The tensors by name, and if `nested` those further down too, with dots between the keys.

    A tensor that safetensors has no form for is written as its parts: `weight.codes`, `weight.scale`.
    """
    for key, item in _items(container):
        if isinstance(item, SavedTensor):
            yield f"{prefix}{key}", item
        elif is_tensor(item):
            yield from _tensors(dict(item), False, f"{prefix}{key}.")
        elif nested and not _is_optimizer(item):
            yield from _tensors(item, True, f"{prefix}{key}.")


def is_tensor(value: object) -> bool:
    """Whether a value of an outline stands for a tensor."""
    return isinstance(value, SavedTensor) or (isinstance(value, Parts) and value.kind in TENSOR_KINDS)


def _is_weight(value: object) -> bool:
    if isinstance(value, SavedTensor):
        return bool(value.whole.shape) and value.whole.torch_dtype.is_floating_point
    return is_tensor(value)


def _is_optimizer(value: object) -> bool:
    """Whether it is an optimizer's state dict, as it is or as `get_state_dict` flattens it."""
    return any(str(key).partition(".")[0] == "param_groups" for key, _ in _items(value))


def _items(container: Any) -> list[tuple[Any, Any]]:
    if is_tensor(container):
        return []
    if isinstance(container, dict):
        return list(container.items())
    return list(enumerate(container)) if isinstance(container, list | tuple) else []


def _at(container: Any, keys: Keys) -> Any:
    for key in keys:
        container = dict(_items(container)).get(key)
    return container


def _find(container: Any, name: str) -> Keys | None:
    """The keys that a name stands for. A key may itself have a slash in it."""
    if name == TOP:
        return ()
    for key, item in _items(container):
        if name == str(key):
            return (key,)
        if name.startswith(f"{key}/") and (rest := _find(item, name.removeprefix(f"{key}/"))) is not None:
            return (key, *rest)
    return None
