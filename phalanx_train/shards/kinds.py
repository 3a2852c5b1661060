"""Takes apart, and builds again, the values of a state dict that are not of Python's or torch's plainest types.

A class is looked up among the modules that are already imported, and is built only if it is of the kind that the
checkpoint says. The `__init__` of a collection or a record is not run.
"""

import argparse
import dataclasses
import enum
import functools
import sys
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Mapping, MutableSequence
from pathlib import PurePath
from typing import Any

import torch

from phalanx_train.compat.dtensors import is_dtensor
from phalanx_train.compat.modules import map_leaves
from phalanx_train.errors import StateError

_CODE = (types.FunctionType, types.BuiltinFunctionType, types.MethodType, functools.partial, type)
_BASES: tuple[Any, ...] = (OrderedDict, defaultdict, dict, list, set, deque, types.SimpleNamespace, object)
_SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    **dict.fromkeys((torch.sparse_csr, torch.sparse_bsr), ("crow_indices", "col_indices", "values")),
    **dict.fromkeys((torch.sparse_csc, torch.sparse_bsc), ("ccol_indices", "row_indices", "values")),
}
TENSOR_KINDS = {"subclass", "sparse", "complex128", "lazy"}


class Parts(dict[str, Any]):
    """A value that is taken apart. Of a tensor, `form` is all but its inner tensors."""

    def __init__(self, kind: str, name: str, parts: Mapping[str, Any], form: Any = None) -> None:
        super().__init__(parts)
        self.kind, self.name, self.form = kind, name, form


def is_code(value: object) -> bool:
    """Whether it is a function, a method, a partial or a class."""
    return isinstance(value, _CODE)


def is_record(value: object) -> bool:
    """Whether it is nothing but its attributes."""
    return _is_record_class(type(value))


def name_of(code: Any) -> str:
    """The `module:qualname` of a function or a class."""
    code = code.func if isinstance(code, functools.partial) else code
    return f"{getattr(code, '__module__', None)}:{getattr(code, '__qualname__', type(code).__qualname__)}"


def tensor_parts(tensor: Any) -> Parts | None:
    """The plain tensors inside one that safetensors has no form for; None if it is not made of such."""
    if torch.nn.parameter.is_lazy(tensor):
        return Parts("lazy", "", {})
    if is_dtensor(tensor) or tensor.is_nested:
        return None
    if hasattr(tensor, "__tensor_flatten__"):
        names, context = tensor.__tensor_flatten__()
        inner = {name: getattr(tensor, name) for name in names}
        return Parts("subclass", name_of(type(tensor)), inner, (tuple(tensor.shape), tensor.stride(), context))
    if tensor.layout in _SPARSE_PARTS:
        inner = {name.lstrip("_"): getattr(tensor.detach(), name)() for name in _SPARSE_PARTS[tensor.layout]}
        coalesced = tensor.layout is torch.sparse_coo and tensor.is_coalesced()
        return Parts("sparse", str(tensor.layout), inner, (tuple(tensor.shape), coalesced))
    if tensor.dtype is torch.complex128:
        return Parts("complex128", "", {"pairs": torch.view_as_real(tensor.resolve_conj())}, (tuple(tensor.shape),))
    return None


def take_apart(value: Any) -> Parts | None:
    """A value as its `Parts`; None if it is of no kind that can be built again."""
    kind = type(value)
    if isinstance(value, torch.Tensor):
        parts = tensor_parts(value)
        return None if parts is None or (parts.kind == "subclass" and _find(parts.name) is not kind) else parts
    if (omegaconf := sys.modules.get("omegaconf")) and omegaconf.OmegaConf.is_config(value):
        return Parts("omegaconf", "", {"value": omegaconf.OmegaConf.to_container(value, resolve=True)})
    if _find(name := name_of(kind)) is not kind:
        return None
    if isinstance(value, enum.Enum):
        return Parts("enum", name, {"value": value.value})
    if isinstance(value, PurePath):
        return Parts("path", name, {"value": str(value)})
    if isinstance(value, tuple):
        return Parts("tuple", name, {"items": list(value)})
    if not _is_holder_class(kind):
        return None
    base = next(base for base in _BASES if isinstance(value, base))
    attributes = dict(getattr(value, "__dict__", {}))
    attributes |= {slot: getattr(value, slot) for slot in _slots(kind) if hasattr(value, slot)}
    if base is defaultdict:
        attributes["default_factory"] = value.default_factory
    items: Any = dict(base.items(value)) if isinstance(value, dict) else None
    items = list(value) if base in (list, set, deque) else items
    is_own_dict = getattr(value, "__dict__", None) is value
    inner = {"items": items, "attributes": None if is_own_dict else attributes}
    return Parts("holder", name, inner, value.maxlen if base is deque else None)


def build(parts: Parts) -> Any:
    """The inverse of `take_apart`."""
    match parts.kind:
        case "lazy":
            return torch.nn.UninitializedParameter()
        case "sparse":
            return _build_sparse(parts)
        case "complex128":
            return torch.view_as_complex(parts["pairs"])
        case "omegaconf":  # its values were resolved, and must not be taken for interpolations
            escaped = map_leaves(str, lambda text: text.replace("${", r"\${"), parts["value"])
            return find_class("omegaconf:OmegaConf").create(escaped)
    found = find_class(parts.name)
    match parts.kind:
        case "subclass" if issubclass(found, torch.Tensor):
            shape, stride, context = parts.form
            return found.__tensor_unflatten__(dict(parts), context, torch.Size(shape), stride)
        case "enum" if issubclass(found, enum.Enum):
            return found(parts["value"])
        case "path" if issubclass(found, PurePath):
            return found(parts["value"])
        case "tuple" if issubclass(found, tuple):  # a struct sequence, as `Tensor.max` returns, has its own `__new__`
            return found(parts["items"]) if hasattr(found, "n_fields") else tuple.__new__(found, parts["items"])
        case "holder" if _is_holder_class(found):
            return _build_holder(found, parts)
    raise ValueError(f"{parts.name} is no {parts.kind}")


def _build_sparse(parts: Parts) -> torch.Tensor:
    layout = {str(layout): layout for layout in _SPARSE_PARTS}[parts.name]
    (shape, coalesced), inner = parts.form, list(parts.values())
    if layout is torch.sparse_coo:
        return torch.sparse_coo_tensor(inner[0], inner[1], shape, is_coalesced=coalesced, check_invariants=True)
    return torch.sparse_compressed_tensor(inner[0], inner[1], inner[2], shape, layout=layout, check_invariants=True)


def _build_holder(kind: Any, parts: Parts) -> Any:
    base = next(base for base in _BASES if issubclass(kind, base))
    value, items = base.__new__(kind), parts["items"]
    if issubclass(kind, dict):
        for key, item in items.items():
            base.__setitem__(value, key, item)
    elif items is not None:
        base.__init__(value, items, *([parts.form] if base is deque else []))
    if parts["attributes"] is None:
        object.__setattr__(value, "__dict__", value)
    for name, item in (parts["attributes"] or {}).items():
        if name in _slots(kind) or (base is defaultdict and name == "default_factory"):
            object.__setattr__(value, name, item)
        else:
            vars(value)[name] = item
    return value


def _is_record_class(kind: type) -> bool:
    return issubclass(kind, argparse.Namespace | types.SimpleNamespace) or dataclasses.is_dataclass(kind)


def _is_holder_class(kind: type) -> bool:
    """Whether its items and attributes are all that there is to it: it has no other base that is written in C."""
    is_collection = issubclass(kind, Mapping | MutableSequence | set)
    in_python = all(base in _BASES or _inherits_new(base) for base in kind.__mro__)
    return (is_collection or _is_record_class(kind)) and in_python


def _inherits_new(kind: type) -> bool:
    return not isinstance(vars(kind).get("__new__"), types.BuiltinFunctionType) and kind.__module__ != "builtins"


@functools.cache
def _slots(kind: type) -> list[str]:
    own = (base for base in kind.__mro__ if "__slots__" in vars(base))
    return [name for base in own for name, each in vars(base).items() if isinstance(each, types.MemberDescriptorType)]


def _find(name: str) -> Any:
    """The object of a `module:qualname`, or None. It goes through `vars`, since a module's `__getattr__` may import."""
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found


def find_class(name: str) -> Any:
    """The class of a `module:qualname`, among the modules that are imported."""
    if not isinstance(found := _find(name), type):
        raise StateError(
            f"the checkpoint holds a {name.replace(':', '.')}; import or define that class before the State is made"
        )
    return found
