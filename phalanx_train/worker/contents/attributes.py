"""Tensors that a module keeps in plain attributes, such as a running centre or a recurrent state."""

from collections.abc import Iterable
from typing import Any

import torch

from phalanx_train.errors import StateError
from phalanx_train.worker.contents.tensors import version
from phalanx_train.worker.exemptions import is_untracked

_SMALL_ELEMENTS = 1 << 16  # up to this size a copy is kept to compare with, since a write through `.data` is not seen
_MOST_ELEMENTS = 1 << 22  # for an attribute that began as None. A larger tensor is an activation kept for inspection


class ModuleAttributes:
    """The checkpoint's part for the tensor attributes that have changed since the State was made.

    They are in no state dict.
    """

    def __init__(self, held: Iterable[object]) -> None:
        self._initial: dict[str, tuple[dict[str, Any], str, torch.Tensor | None, object, torch.Tensor | None]] = {}
        modules = (each for each in held if isinstance(each, torch.nn.Module))
        for index, module in enumerate(each for each in modules if not type(each).__module__.startswith("torch.")):
            for name, value in vars(module).items():
                key = f"{index}.{type(module).__name__}.{name}"
                if value is None and not name.startswith("_"):
                    self._initial[key] = vars(module), name, None, None, None
                elif _is_data(value) and not is_untracked(value):
                    copy = value.clone() if value.numel() <= _SMALL_ELEMENTS else None
                    self._initial[key] = vars(module), name, value, version(value), copy
        self._changed: set[str] = set()

    def capture(self) -> dict[str, tuple[torch.Tensor | None, bool]]:
        """Each changed attribute's value, and whether it is still the first object, to which other code may refer."""
        saved = {}
        for key, (attributes, name, first, first_version, copy) in self._initial.items():
            value: Any = attributes.get(name)
            if value is not first:
                is_kept = _is_data(value) and (first is not None or value.numel() <= _MOST_ELEMENTS)
                if value is None or is_kept:
                    saved[key] = value, False
            elif first is not None:
                if version(first) != first_version or (copy is not None and not _is_same(first, copy)):
                    self._changed.add(key)
                if key in self._changed:
                    saved[key] = value, True
        return saved

    @torch.no_grad()
    def reinstate(self, saved: dict[str, tuple[torch.Tensor | None, bool]], resized: bool) -> None:
        """Put the saved values back, in place where they were changed in place."""
        for key, (value, in_place) in saved.items():
            if key not in self._initial:
                raise StateError(f"the checkpoint does not match the script: it has no tensor {key.partition('.')[2]}")
            attributes, name, first, *_ = self._initial[key]
            if in_place and first is not None and value is not None and first.shape == value.shape:
                attributes[name] = first.copy_(value)
            else:
                attributes[name] = value


def _is_data(value: object) -> bool:
    """Whether it is a plain tensor to save. One that has a gradient is computed again at each step."""
    return type(value) is torch.Tensor and not (value.requires_grad or value.is_meta or value.is_inference())


def _is_same(tensor: torch.Tensor, copy: torch.Tensor) -> bool:
    return tensor.layout is not torch.strided or torch.equal(tensor, copy.to(tensor.device))
