"""Splits a state dict into its tensors and the rest, and joins them again. Nothing is pickled.

The rest is MessagePack in which a scalar stands for itself and anything else is `[tag, ...]`.
"""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import numpy as np
import torch

from phalanx_train.compat.dtensors import is_dtensor, local
from phalanx_train.errors import StateError
from phalanx_train.shards.kinds import Parts, build, is_code, name_of, take_apart, tensor_parts
from phalanx_train.util.garbage import uncollected

MAX_TREE_BYTES = 1 << 30
MAX_DEPTH = 64

_PLAIN = {type(None), bool, float, str, bytes}
_TENSORS = {torch.Tensor, torch.nn.Parameter}
_SEQUENCES: dict[str, type] = {kind.__name__: kind for kind in (list, tuple, set, frozenset, torch.Size)}
_MAPPINGS: dict[str, type] = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
_FACTORIES: dict[str, type] = {kind.__name__: kind for kind in (int, float, list, dict, set)}
_SEQUENCE_TAGS = {kind: tag for tag, kind in _SEQUENCES.items()}
_MAPPING_TAGS = {kind: tag for tag, kind in _MAPPINGS.items()}


class FoundTensors(dict[str, torch.Tensor]):
    """A state's tensors, by path. A tensor that is met again keeps its first path."""

    def __init__(self) -> None:
        self._paths: dict[int, str] = {}
        self.functions: dict[tuple[str, str], object] = {}
        """By path and name. They are not saved: a restore takes them from the script, so a checkpoint names no code."""

    def add(self, path: str, tensor: torch.Tensor) -> str:
        """Record a tensor, and return the path under which it is saved."""
        if id(tensor) not in self._paths:
            while path in self:  # as for the keys 0 and "0"
                path += "'"
            self[path], self._paths[id(tensor)] = tensor, path
        return self._paths[id(tensor)]


@uncollected()
def flatten(root: Mapping[str, Any]) -> tuple[FoundTensors, bytes]:
    """The tensors by path (`optim/state/0/exp_avg`), and the encoded rest."""
    tensors = FoundTensors()
    tree = {name: _encode(value, name, tensors, 0) for name, value in root.items()}
    try:
        encoded = msgspec.msgpack.encode(tree)
    except UnicodeError as error:
        raise StateError(f"State cannot save a string that is not valid Unicode ({error})") from None
    if len(encoded) > MAX_TREE_BYTES:
        raise StateError(f"the state outside tensors takes {len(encoded)} bytes; the limit is {MAX_TREE_BYTES}")
    return tensors, encoded


@uncollected()
def unflatten(
    encoded: bytes | memoryview,
    tensor: Callable[[str], object],
    function: Callable[[str, str], object] | None = None,
    only: str | None = None,
) -> dict[str, Any]:
    """The inverse of `flatten`, with `tensor(path)` in each tensor's place and `function(path, name)` in a function's.

    Without `function` the script is not at hand, so no class is looked up either, and such values stay `Parts`.
    """
    nodes = msgspec.msgpack.decode(encoded, type=dict[str, msgspec.Raw])
    names = nodes if only is None else [only]
    return {name: _decode(msgspec.msgpack.decode(nodes[name]), tensor, function) for name in names}


def _encode(value: Any, path: str, tensors: FoundTensors, depth: int) -> Any:
    kind = type(value)
    if kind in _TENSORS and value.layout is torch.strided and value.dtype is not torch.complex128:
        return ["tensor", tensors.add(path, value)]
    if kind in _PLAIN:
        return value
    if kind is int:
        return value if value.bit_length() < 64 else ["int", hex(value)]
    if depth > MAX_DEPTH:
        raise StateError(f"State cannot save {path[:80]}...: it contains itself, or is over {MAX_DEPTH} levels deep")
    depth += 1
    if kind in _MAPPING_TAGS or (kind is defaultdict and value.default_factory in _FACTORIES.values()):
        keys = [key if type(key) is str else _encode(key, path, tensors, depth) for key in value]
        values = [
            item if type(item) in _PLAIN else _encode(item, f"{path}/{key}", tensors, depth)
            for key, item in value.items()
        ]
        if kind is defaultdict:
            return ["defaultdict", keys, values, value.default_factory.__name__]
        # A module's state dict carries its submodules' versions as an attribute.
        metadata = None if kind is dict else _encode(getattr(value, "_metadata", None), path, tensors, depth)
        return [_MAPPING_TAGS[kind], keys, values, metadata]
    if kind in _SEQUENCE_TAGS or kind is deque:
        items = [_encode(item, f"{path}/{index}", tensors, depth) for index, item in enumerate(value)]
        return ["deque", items, value.maxlen] if kind is deque else [_SEQUENCE_TAGS[kind], items]
    if is_code(value):
        tensors.functions[path, name_of(value)] = value
        return ["function", path, name_of(value)]
    if is_dtensor(value):
        if (inner := tensor_parts(local(value))) and len(inner) > 1:
            raise StateError(
                f"State cannot save {path}, a DTensor whose shards are each a {type(local(value)).__name__}; "
                "keep it in plain tensors, or do not shard it"
            )
        return ["tensor", tensors.add(path, value)]
    if (parts := take_apart(value)) is not None:
        items = [_encode(item, f"{path}/{key}", tensors, depth) for key, item in parts.items()]
        return ["parts", parts.kind, parts.name, list(parts), items, _encode(parts.form, path, tensors, depth)]
    if isinstance(value, torch.Tensor) and type(value.detach()) is torch.Tensor:  # as from a subclass of Parameter
        return ["tensor", tensors.add(path, value.detach())]
    return _encode_leaf(value, path)


def _encode_leaf(value: Any, path: str) -> list[Any]:
    if (type(value) is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind not in "OVT":
        shape = value.shape if type(value) is np.ndarray else None
        return ["numpy", value.dtype.str, shape, value.tobytes()]
    match value:
        case torch.dtype():
            return ["dtype", str(value).removeprefix("torch.")]
        case torch.device():
            return ["device", str(value)]
        case complex():
            return ["complex", value.real, value.imag]
        case range():
            return ["range", value.start, value.stop, value.step]
    kind = f"{type(value).__module__}.{type(value).__qualname__}"
    raise StateError(
        f"State cannot save {path}, which is a {kind}. A state dict may hold tensors, NumPy arrays, numbers, strings, "
        "paths, and collections, enums and dataclasses whose classes are defined at the top level of a module"
    )


def _decode(node: Any, tensor: Callable[[str], object], function: Callable[[str, str], object] | None) -> Any:
    if type(node) is not list:
        return node
    match node:
        case ["tensor", path]:
            return tensor(path)
        case ["function", path, name]:
            return function(path, name) if function else Parts("function", name, {})
        case ["parts", kind, name, keys, values, form]:
            items = {key: _decode(value, tensor, function) for key, value in zip(keys, values, strict=True)}
            parts = Parts(kind, name, items, _decode(form, tensor, function))
            return build(parts) if function else parts
        case ["int", digits]:
            return int(digits, 16)
        case ["defaultdict", keys, values, factory]:
            return defaultdict(_FACTORIES[factory], _decode(["dict", keys, values, None], tensor, function))
        case [tag, keys, values, metadata] if tag in _MAPPINGS:
            pairs = zip(keys, values, strict=True)
            mapping = _MAPPINGS[tag](
                {_decode(key, tensor, function): _decode(value, tensor, function) for key, value in pairs}
            )
            if metadata is not None:
                mapping._metadata = _decode(metadata, tensor, function)
            return mapping
        case ["deque", items, maxlen]:
            return deque((_decode(item, tensor, function) for item in items), maxlen)
        case [tag, items] if tag in _SEQUENCES:
            return _SEQUENCES[tag]([_decode(item, tensor, function) for item in items])
        case ["numpy", dtype, shape, data]:
            array = np.frombuffer(data, dtype).copy() if data else np.zeros(1 if shape is None else 0, dtype)
            return array[0] if shape is None else array.reshape(shape)
        case ["dtype", name] if isinstance(dtype := getattr(torch, name), torch.dtype):
            return dtype
        case ["device", name]:
            return torch.device(name)
        case ["complex", real, imaginary]:
            return complex(real, imaginary)
        case ["range", start, stop, step]:
            return range(start, stop, step)
    raise ValueError(f"unknown node {str(node)[:40]}")
