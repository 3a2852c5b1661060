"""A digest of each entry of a rank's state, for `phalanx drill` to compare. It issues no collective of its own."""

from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import xxhash

from phalanx_train.compat.dtensors import local
from phalanx_train.shards.layout import TensorMetadata
from phalanx_train.shards.tree import flatten
from phalanx_train.worker.contents import random_state
from phalanx_train.worker.contents.tracked import state_of
from phalanx_train.worker.drill.hook import GENERATORS, Digests

_MAX_DEPTH = 8  # below which all is one entry
_MAX_ITEMS = 64  # plain values in a collection that are each an entry
_MAX_SHOWN = 40  # characters of a value that stands for itself
# What holds readings of the clock, or records that depend on where a run was resumed, by the module of its class.
_TIMED = {
    "phalanx_train.hf.progress": ("seconds", "state", "data"),
    "phalanx_train.hf.outcomes": ("progress",),
    "phalanx_train.lightning.progress": ("callbacks", "attributes", "logged", "data", "export"),
}


@torch.no_grad()
def digest(objects: Mapping[str, Any]) -> Digests:
    """A digest of each entry of the objects' state and of the global random generators, by path."""
    generators = random_state.capture()
    digests: Digests = {}
    for name, each in objects.items():
        state = state_of(each)
        if timed := _TIMED.get(type(each).__module__):
            state = {key: value for key, value in state.items() if key not in timed}
        digests.update(_entries(name, state, 0))
    random_state.reinstate(generators)  # since a `state_dict` may draw
    return digests | {GENERATORS + name: checksum(name, state) for name, state in generators.items()}


def _entries(path: str, value: Any, depth: int) -> Iterator[tuple[str, int | str]]:
    if isinstance(value, set | frozenset):  # whose order depends on the process
        value = sorted(value, key=repr)
    if isinstance(value, Mapping | list | tuple | deque) and value and depth < _MAX_DEPTH:
        items = value if isinstance(value, Mapping) else dict(enumerate(value))
        if len(items) <= _MAX_ITEMS or any(isinstance(item, torch.Tensor | Mapping) for item in items.values()):
            for key, item in items.items():
                yield from _entries(f"{path}/{key}", item, depth + 1)
            return
    is_plain = type(value) in (type(None), bool, float, str) or (type(value) is int and value.bit_length() <= 64)
    yield path, repr(value) if is_plain and len(repr(value)) <= _MAX_SHOWN else checksum(path, value)


def checksum(path: str, value: Any) -> int:
    """A checksum of the value's bits. It refuses what a snapshot would refuse, with the same message."""
    tensors, rest = flatten({path: value})
    total = xxhash.xxh3_64(rest)
    for name, tensor in tensors.items():
        whole = TensorMetadata.of(name, tensor)
        total.update(f"{whole.dtype}{whole.shape}".encode())
        if (part := local(tensor)).numel():
            dense = part.detach().cpu().resolve_conj().resolve_neg().contiguous()
            total.update(dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy().data)
    return total.intdigest()
