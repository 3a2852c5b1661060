"""How a state dict that DCP has flattened lies in a shard: as nested dicts, with nothing pickled."""

import pickle
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from phalanx_train.compat.dcp import is_sharded_otherwise, load_plain_pickle
from phalanx_train.errors import StateError
from phalanx_train.shards.kinds import is_code
from phalanx_train.shards.layout import OWN

Keys = tuple[str | int, ...]  # that lead to an entry: a dict's as strings, and a list's indices

_PICKLE_STARTS = tuple(pickle.PROTO + bytes([protocol]) for protocol in range(2, pickle.HIGHEST_PROTOCOL + 1))


def name_of(keys: Keys) -> str:
    """DCP's name for an entry."""
    return ".".join(map(str, keys))


def path_of(keys: Keys) -> str:
    """A shard's name for an entry."""
    return "/".join(map(str, keys))


def nest(values: Mapping[str, Any], keys: Mapping[str, Keys]) -> tuple[dict[str, Any], list[str]]:
    """The entries as nested dicts, and the names of those that were pickled, which are now in a tuple of one.

    DCP looks into every mapping, so no entry is a dict itself, and `walk` can tell where the nesting ends.
    """
    state: dict[Any, Any] = {}
    pickled = []
    for name, value in values.items():
        if is_pickle(value):
            value = (_unpickled(name, value),)
            pickled.append(name)
        elif isinstance(value, torch.Tensor):
            if is_sharded_otherwise(value):
                raise StateError(
                    f"State cannot save {name}, a {type(value).__name__} that is sharded and is no DTensor; "
                    "use FSDP2, or give FSDP1 a device_mesh"
                )
        elif is_code(value) or (isinstance(value, list | tuple) and any(map(is_code, value))):
            raise StateError(f"State cannot save {name}, which holds a function or a class; leave it out")
        *outer, last = keys[name]
        inner = state
        for key in outer:
            inner = inner.setdefault(key, {})
        inner[last] = value
    if OWN in state:
        raise StateError(f"State cannot save {OWN}: that name is reserved")
    return state, pickled


def walk(state: Mapping[Any, Any], outer: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """The entries of what `nest` returned, each with its keys."""
    for key, value in state.items():
        if type(value) is dict:
            yield from walk(value, (*outer, key))
        else:
            yield (*outer, key), value


def is_pickle(value: object) -> bool:
    """Whether it is bytes that `pickle.dumps` may have made, as torchtitan's loader does of its state."""
    return type(value) is bytes and value.startswith(_PICKLE_STARTS)


def pickled_again(name: str, stored: Any) -> bytes:
    """The bytes that the script expects for an entry that it gave as a pickle. Unpickling them builds only data."""
    data = pickle.dumps(stored[0])
    _unpickled(name, data)
    return data


def _unpickled(name: str, data: bytes) -> Any:
    try:
        return load_plain_pickle(data)
    except Exception as error:  # bytes that only look like a pickle can raise anything
        raise StateError(
            f"{name} is a pickle of more than tensors, arrays, numbers, strings and their collections ({error}). "
            "A checkpoint holds no pickle, so put the values themselves in the state dict"
        ) from None
