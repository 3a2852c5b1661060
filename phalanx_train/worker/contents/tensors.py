"""Writes to a script's tensors in place, whatever their kind, and loads a module whose tensors that has filled."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from phalanx_train.compat.dtensors import local
from phalanx_train.compat.modules import STATE_DICT_METHODS, has_state_dict_hooks, version_of
from phalanx_train.shards.kinds import tensor_parts


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether it is a dense tensor or parameter, and no subclass."""
    return type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout is torch.strided


def is_writable(tensor: torch.Tensor) -> bool:
    """Whether each of its elements can be given a value of its own."""
    expanded = tensor.layout is torch.strided and 0 in tensor.stride() and not tensor.is_contiguous()
    return not (expanded or tensor.is_inference() or tensor.is_meta)


def data_pointer(value: object) -> int:
    """Where a tensor's memory begins; 0 if it has none, or is no tensor."""
    return local(value).data_ptr() if isinstance(value, torch.Tensor) and is_plain(local(value)) else 0


def is_flat_in_ram(tensor: torch.Tensor) -> bool:
    """Whether its elements, in order, are the bytes at its `data_ptr` in the host's memory."""
    is_dense = tensor.is_cpu and tensor.is_contiguous() and tensor.data_ptr() != 0
    return is_dense and not (tensor.is_conj() or tensor.is_neg())


def buffers_in(state: Mapping[str, object], module: nn.Module) -> set[str]:
    """The keys of the module's buffers in its state dict, where wrappers may have renamed them."""
    named = dict(module.named_buffers(remove_duplicate=False))
    addresses = set(map(data_pointer, named.values())) - {0}
    return {key for key, value in state.items() if key in named or data_pointer(value) in addresses}


def version(tensor: torch.Tensor) -> object:
    """A value that changes with each write to the tensor that autograd would see."""
    return None if is_lazy(tensor) or tensor.is_inference() else (version_of(tensor), version_of(local(tensor)))


def fill(target: torch.Tensor, source: torch.Tensor) -> None:
    """Copy the bits. A subclass's own `copy_` may round them, so its inner tensors are copied instead."""
    if target is source or is_lazy(source):
        return
    if is_lazy(target):
        target.materialize(source.shape)
    if hasattr(target, "__tensor_flatten__") and type(target) is type(source):
        ours, theirs = tensor_parts(target), tensor_parts(source)
        if ours is not None and theirs is not None and ours.keys() == theirs.keys():
            for name, inner in ours.items():
                fill(inner, theirs[name])
            return
    if is_writable(target):
        target.copy_(source)
    elif target.is_inference():
        with torch.inference_mode():
            target.copy_(source)


def has_default_state_dict(module: nn.Module) -> bool:
    """Whether its state dict is its parameters and buffers, and no code of the script's saves or loads it."""
    modules = list(module.modules())
    methods = (getattr(kind, name) for kind in set(map(type, modules)) for name in STATE_DICT_METHODS)
    return all(getattr(method, "__module__", "").startswith("torch.nn.modules.") for method in methods) and not any(
        has_state_dict_hooks(each) or "load_state_dict" in vars(each) for each in modules
    )


def load_module(module: nn.Module, state: Mapping[str, Any]) -> None:
    """Load a module's state dict.

    `load_state_dict` takes time that is quadratic in a module's children, so it is called only where it matters.
    """
    live = module.state_dict(keep_vars=True) if has_default_state_dict(module) else None
    if live is None or live.keys() != state.keys() or not all(_fits(live[key], state[key]) for key in live):
        module.load_state_dict(state)
        return
    for key, tensor in live.items():
        fill(tensor, state[key])


def _fits(live: torch.Tensor, saved: object) -> bool:
    return isinstance(saved, torch.Tensor) and (is_lazy(live) or is_lazy(saved) or live.shape == saved.shape)
