"""Saves and loads optimizers where their own methods would cast the state, or gather it."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from phalanx_train.compat.modules import map_leaves, takes_load_hooks


def unwrapped(optimizer: Optimizer) -> Optimizer:
    """The real optimizer, inside accelerate's wrapper if there is one."""
    inner = vars(optimizer).get("optimizer")
    return unwrapped(inner) if isinstance(inner, Optimizer) else optimizer


def parameters_of(optimizer: Any) -> list[Any]:
    """The parameters of an optimizer; or, given its state dict, their keys."""
    groups = optimizer.get("param_groups", ()) if isinstance(optimizer, dict) else optimizer.param_groups
    return [parameter for group in groups for parameter in group.get("params", ())]


def is_zero(value: object) -> bool:
    """Whether it is a ZeroRedundancyOptimizer. Importing that class is slow, so it is known by its name."""
    kinds = type(unwrapped(value)).__mro__ if isinstance(value, Optimizer) else ()
    return any(kind.__name__ == "ZeroRedundancyOptimizer" for kind in kinds)


def zero_state(optimizer: Optimizer) -> dict[str, Any]:
    """A ZeroRedundancyOptimizer's state as an ordinary state dict, for this rank's parameters only."""
    zero: Any = unwrapped(optimizer)
    state, local = Optimizer.state_dict(zero), zero.optim.state
    return state | {"state": {index: local[each] for index, each in enumerate(parameters_of(zero)) if each in local}}


def zero_share(optimizer: Optimizer) -> set[int]:
    """The keys of the parameters that this rank steps."""
    zero: Any = unwrapped(optimizer)
    mine = set(parameters_of(zero.optim))
    return {index for index, parameter in enumerate(parameters_of(zero)) if parameter in mine}


def load_zero(optimizer: Optimizer, state: dict[str, Any]) -> None:
    """Load what `zero_state` returned."""
    zero: Any = unwrapped(optimizer)
    with uncast([zero]):
        Optimizer.load_state_dict(zero, state)
    zero.optim.state.clear()
    zero.optim.state.update(zero.state)
    zero.state.clear()
    for whole, own in zip(zero.param_groups, zero.optim.param_groups, strict=True):
        own.update({key: value for key, value in whole.items() if key != "params"})


@contextlib.contextmanager
def uncast(objects: Iterable[object]) -> Iterator[None]:
    """Within, the optimizers among `objects` load their state as it is, and into the groups that they have.

    `Optimizer.load_state_dict` casts state to its parameter's dtype, in time that is quadratic in their number. So the
    state is taken out just before that, and put in place just after.
    """
    taken: dict[int, tuple[Any, ...]] = {}

    def take(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        taken[id(optimizer)] = saved, optimizer.state, optimizer.param_groups
        return saved | {"state": {}}

    def put(optimizer: Optimizer) -> None:
        saved, state, groups = taken.pop(id(optimizer))
        for group, loaded in zip(groups, optimizer.param_groups, strict=True):  # the script may refer to these
            loaded = dict(loaded)
            group.clear()
            group.update(loaded)
        rest, places = dict(saved["state"]), ((group, each) for group in groups for each in group["params"])
        state.clear()
        for key, (group, parameter) in zip(parameters_of(saved), places, strict=True):
            if key in rest:
                state[parameter] = _moved(rest.pop(key), parameter, group)
        state.update(rest)
        optimizer.state, optimizer.param_groups = state, groups

    with contextlib.ExitStack() as stack:
        for each in objects:
            if isinstance(each, Optimizer) and takes_load_hooks(each):
                stack.enter_context(each.register_load_state_dict_pre_hook(take))
                stack.enter_context(each.register_load_state_dict_post_hook(put, prepend=True))
        yield


def _moved(state: Any, parameter: torch.Tensor, group: dict[str, Any]) -> Any:
    """A parameter's optimizer state, on the devices that torch would choose."""
    if parameter.is_cpu or not isinstance(state, dict):
        return state
    moved = map_leaves(torch.Tensor, lambda tensor: tensor.to(parameter.device), state)
    if "step" in state and not (group.get("fused") or group.get("capturable")):
        moved["step"] = state["step"]
    return moved
