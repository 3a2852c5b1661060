"""Saves what a pass leaves in a sampler or an iterable for the next: a list shuffled in place, a count of passes."""

import contextlib
import copy
import hashlib
from typing import Any

import msgspec
import numpy as np
import torch

from phalanx_train.checkpoint import tree
from phalanx_train.errors import StateError

# By attribute: the digests of its value as the script made it and as the last pass left it, and the latter value.
Leftovers = dict[str, tuple[bytes, bytes, Any]]

_MAX_ARRAY_BYTES = 64 << 20  # a larger one is the data, which would take long to read


class Attributes:
    """The plain attributes of some objects, from the beginning of a pass to its end.

    Making it gives `left` to those that are still as the script made them, as after a resume.
    """

    def __init__(self, holders: list[Any], left: Leftovers) -> None:
        self._holders = [each for each in holders if not type(each).__module__.startswith(("torch.", "torchdata."))]
        self._origins: dict[str, bytes] = {}
        for key, attributes, name, digest in self._digests():
            origin, latest, value = left.get(key, (digest, digest, None))
            self._origins[key] = origin if digest == latest else digest
            if digest == origin != latest:
                tensors, encoded = copy.deepcopy(value)
                attributes[name] = tree.unflatten(encoded, tensors.__getitem__)[key]

    def leftovers(self) -> Leftovers:
        left: Leftovers = {}
        for key, attributes, name, digest in self._digests():
            if digest != self._origins.get(key, digest):
                with contextlib.suppress(StateError):  # it is not plain data
                    tensors, encoded = tree.flatten({key: attributes[name]})
                    left[key] = (self._origins[key], digest, (copy.deepcopy(dict(tensors)), encoded))
        return left

    def _digests(self) -> list[tuple[str, dict[str, Any], str, bytes]]:
        return [
            (f"{number}.{name}", vars(holder), name, digest)
            for number, holder in enumerate(self._holders)
            for name, value in getattr(holder, "__dict__", {}).items()
            if (digest := _digest(value))
        ]


def _digest(value: Any) -> bytes | None:
    if type(value) is torch.Tensor and value.is_cpu and not value.is_floating_point():
        value = value.numpy()
    if value is None or isinstance(value, int | float | list | dict | np.ndarray):
        with contextlib.suppress(TypeError, OverflowError, RecursionError):
            return hashlib.blake2b(msgspec.msgpack.encode(value, enc_hook=_array_bytes), digest_size=8).digest()
    return None


def _array_bytes(value: Any) -> bytes:
    if (type(value) is np.ndarray or isinstance(value, np.generic)) and value.nbytes <= _MAX_ARRAY_BYTES:
        return bytes(value.tobytes())
    raise TypeError(type(value))
