"""What modules, optimizers and tensors keep under private names."""

from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any

import torch
from torch import nn

from phalanx_train.compat import features

STATE_DICT_METHODS = "state_dict", "load_state_dict", "_save_to_state_dict", "_load_from_state_dict", "set_extra_state"
COMPILED = "_orig_mod"  # the submodule under which `torch.compile` keeps what it wraps

# A module's own registries, which can be written to. A slot may hold None.
parameter_slots: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")
buffer_slots: Callable[[nn.Module], dict[str, Any]] = attrgetter("_buffers")
submodule_slots: Callable[[nn.Module], dict[str, Any]] = attrgetter("_modules")
non_persistent: Callable[[nn.Module], set[str]] = attrgetter("_non_persistent_buffers_set")

version_of: Callable[[torch.Tensor], int] = attrgetter("_version")  # it rises with each write that autograd would see


def class_names(objects: Iterable[object]) -> set[str]:
    """The names of the objects' classes and of their bases, to know a class without importing it."""
    return {base.__name__ for kind in set(map(type, objects)) for base in kind.__mro__}


def check_names(held: list[object]) -> None:
    """Raise `StateError` if this torch lacks a private name that saving these objects takes."""
    kinds = class_names(held)
    if "Optimizer" in kinds:
        features.OPTIMIZERS.require()
    modules = [each for each in held if isinstance(each, nn.Module)]
    if "FSDPModule" in kinds and not any(map(is_managed_by_fsdp, modules)):
        features.FSDP.require(*modules)


def has_state_dict_hooks(module: nn.Module) -> bool:
    """Whether a hook runs when the module's state dict is made or loaded."""
    return bool(
        module._state_dict_hooks
        or module._state_dict_pre_hooks
        or module._load_state_dict_post_hooks
        or len(module._load_state_dict_pre_hooks) > ("_load_hook" in vars(module))  # a lazy module has one of torch's
    )


def is_initialized(module: nn.Module) -> bool:
    """Whether `Module.__init__` has run."""
    return "_modules" in vars(module)


def is_managed_by_fsdp(module: nn.Module) -> bool:
    """Whether FSDP swaps its parameters for whole ones and back."""
    return "_is_fsdp_managed_module" in vars(module)


def takes_load_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Whether load hooks can be registered on it. Not so on a wrapper that never ran `Optimizer.__init__`."""
    return "_optimizer_load_state_dict_pre_hooks" in vars(optimizer)


def steps_within_backward(zero: Any) -> bool:
    """Whether a ZeroRedundancyOptimizer was made with `overlap_with_ddp`."""
    features.ZERO.require(zero)
    return bool(zero._overlap_with_ddp)


def map_leaves(kind: type, function: Callable[[Any], Any], tree: Any) -> Any:
    """A copy of nested containers, with `function` applied to the leaves of one kind."""
    return torch.utils._pytree.tree_map_only(kind, function, tree)
