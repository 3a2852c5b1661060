"""Everything that a rank's checkpoint holds: the script's objects, and what exactness and export need besides."""

import operator
from collections import deque
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
import torch

from phalanx_train.compat.ddp import find_wrappers
from phalanx_train.compat.modules import check_names, parameter_slots, steps_within_backward
from phalanx_train.errors import StateError
from phalanx_train.shards.kinds import is_record
from phalanx_train.shards.layout import OWN
from phalanx_train.util.garbage import uncollected
from phalanx_train.worker.contents import optimizers, random_state
from phalanx_train.worker.contents.descriptions import Descriptions
from phalanx_train.worker.contents.engines import EngineState
from phalanx_train.worker.contents.holdings import (
    GENERATORS,
    SCALARS,
    holdings,
    is_stateful,
    is_value,
    items_of,
    label,
    members,
)
from phalanx_train.worker.contents.structure import Structure
from phalanx_train.worker.contents.tensors import fill, has_default_state_dict, is_writable, load_module

_CONTAINERS = (np.ndarray, deque, set)  # besides dicts and lists


class Part(Protocol):
    """State that Phalanx keeps for itself, such as the position in the data."""

    def capture(self) -> Any:
        """What to save, as tensors, containers and plain values."""

    def reinstate(self, saved: Any, resized: bool) -> None:
        """Take back what `capture` returned, once the script's objects are restored.

        It is not called if an older checkpoint lacks this part.
        """


class TrackedObjects:
    """The objects that were given to a `State`, what they hold, and the parts that are saved with them."""

    @uncollected()
    def __init__(self, objects: Mapping[str, Any]) -> None:
        self.objects = objects
        self.parts: dict[str, Part] = {}
        self.members = dict(members(objects))
        """The objects, and those in the dicts and lists among them, by the keys that lead to each."""
        holders = holdings(objects)
        roots = [each for each in holders.values() if isinstance(each, torch.nn.Module)]
        submodules = [module for root in roots for module in root.modules()]
        self.engines = [each for each in objects.values() if isinstance(each, EngineState)]
        held = (*holders.values(), *submodules, *(each for engine in self.engines for each in engine.held))
        self.held: list[Any] = list({id(each): each for each in held}.values())
        """All that the objects are or hold, to a small depth."""
        check_names(self.held)
        self.wrappers = find_wrappers(objects.values())
        self.direct_wrappers = len(self.wrappers)  # they come first, since format 1 knew no others
        if any(all(root is not each for each in objects.values()) for root in roots):
            self.wrappers += [each for each in find_wrappers(roots) if not any(map(each.is_like, self.wrappers))]
        self.wrappers += [each.wrapper for each in self.engines if each.wrapper]
        self.optimizers = {
            label(keys): optimizers.unwrapped(each)
            for keys, each in self.members.items()
            if isinstance(each, torch.optim.Optimizer)
        }
        self.optimizers |= {f"{each.name}/optimizer": each.optimizer for each in self.engines if each.optimizer}
        self._modules = {name: each for name, each in objects.items() if isinstance(each, torch.nn.Module)}
        self._descriptions = Descriptions(self._modules, roots)
        self._ties = {name: _ties(module) for name, module in self._modules.items()}
        self._default_modules = {
            name: module for name, module in self._modules.items() if has_default_state_dict(module)
        }
        self.structure = Structure(objects, holders)

    @property
    def device(self) -> torch.device:
        """The accelerator that this rank trains on, as far as can be told, or else the CPU."""
        tensors = [each for each in self.members.values() if isinstance(each, torch.Tensor)]
        modules = (each for each in self.held if isinstance(each, torch.nn.Module))
        tensors += [each for module in modules for each in parameter_slots(module).values() if each is not None]
        default = torch.device("cuda" if torch.cuda.is_initialized() else "cpu")
        return next((tensor.device for tensor in tensors if not (tensor.is_cpu or tensor.is_meta)), default)

    @uncollected()
    def capture(self, step: int) -> dict[str, Any]:
        """The whole state of this rank at `step`, as nested containers that share its tensors."""
        state = {  # `keep_vars` spares a new tensor for each parameter
            name: each.state_dict(keep_vars=True) if name in self._default_modules else state_of(each)
            for name, each in self.objects.items()
        }
        for name, module in self._modules.items():
            for key, first in self._ties[name].items():  # one object is stored once
                if {key, first} <= state[name].keys() and module.get_parameter(key) is module.get_parameter(first):
                    state[name][key] = state[name][first]
        state[OWN] = {
            "step": step,
            "modules": self._descriptions.capture(state),
            "optimizers": {name: type(optimizer).__name__ for name, optimizer in self.optimizers.items()},
            "structure": self.structure.capture(),
            "ddp": [wrapper.capture() for wrapper in self.wrappers],
            **{name: part.capture() for name, part in self.parts.items()},
            "random": random_state.capture(),  # last, since a `state_dict` may draw
        }
        return state


def check_saveable(name: str, candidate: object) -> None:
    """Refuse what cannot be restored in place."""
    if name.startswith("__"):
        raise StateError(f"State cannot save {name}: names that begin with two underscores are reserved")
    for keys, each in members({name: candidate}):
        if optimizers.is_zero(each) and steps_within_backward(optimizers.unwrapped(each)):
            raise StateError(
                f"State cannot save {label(keys)}, a ZeroRedundancyOptimizer that steps within the backward pass; "
                "give it overlap_with_ddp=False"
            )
    if isinstance(candidate, (torch.Tensor, dict, list, *_CONTAINERS, *GENERATORS)) or is_stateful(candidate):
        return
    if isinstance(candidate, torch.utils.data.DataLoader):
        advice = f"leave it out, and take its batches with `for batch in state.batches({name}):`"
    elif type(candidate) in SCALARS or isinstance(candidate, np.generic):
        advice = f'put it in a dict: `values = {{"{name}": {name}}}`, `State(values=values)`'
    else:
        advice = "give it both, or keep its values in a dict and pass that"
    raise StateError(
        f"State cannot save {name}, which is a {type(candidate).__name__} "
        f"with no state_dict and load_state_dict; {advice}"
    )


def state_of(saved: Any) -> Any:
    """The state of anything that `check_saveable` accepts. It shares its tensors with the object."""
    if isinstance(saved, torch.Tensor):
        return saved
    if is_stateful(saved):
        return optimizers.zero_state(saved) if optimizers.is_zero(saved) else saved.state_dict()
    if isinstance(saved, GENERATORS):
        return random_state.of(saved)
    if isinstance(saved, _CONTAINERS):
        return saved
    states = {key: item if is_value(item) else state_of(item) for key, item in items_of(saved)}
    return states if isinstance(saved, dict) else list(states.values())


@torch.no_grad()
def load_into(target: Any, state: Any) -> None:
    """The inverse of `state_of`, in place."""
    if isinstance(target, torch.Tensor):
        fill(target, state)
    elif optimizers.is_zero(target):
        optimizers.load_zero(target, state)
    elif is_stateful(target):
        with optimizers.uncast(holdings({"": target}).values()):
            load_module(target, state) if isinstance(target, torch.nn.Module) else target.load_state_dict(state)
    elif isinstance(target, GENERATORS):
        random_state.put(target, state)
    elif isinstance(target, _CONTAINERS):
        if type(state) is not type(target) or merged(target, state) is not target:
            raise TypeError(f"the checkpoint has another type or shape for this {type(target).__name__}")
    elif not isinstance(state, dict if isinstance(target, dict) else list | tuple):
        raise TypeError(f"the checkpoint has a {type(state).__name__} for this {type(target).__name__}")
    else:
        old = dict(items_of(target))
        new = {key: merged(old.get(key), item) for key, item in items_of(state)}
        if isinstance(target, list):
            target[:] = new.values()
        elif isinstance(target, dict):
            target.clear()
            for key, item in new.items():  # a Counter's `update` would add
                target[key] = item


def merged(live: Any, saved: Any) -> Any:
    """What takes the place of an item of a container: the same object if it can be, as the script may refer to it."""
    if type(live) in SCALARS or live is saved or saved is None:
        return saved
    if isinstance(live, torch.Tensor):
        if not isinstance(saved, torch.Tensor) or (live.shape, live.dtype) != (saved.shape, saved.dtype):
            return saved
        if not is_writable(live) or (
            (type(live), live.layout) != (type(saved), saved.layout) and not live.requires_grad
        ):
            return saved
    elif is_value(live):
        if type(live) is not type(saved):
            return saved
        if isinstance(live, tuple):
            items = [merged(*pair) for pair in zip(live, saved, strict=False)]
            return live if len(live) == len(saved) and all(map(operator.is_, live, items)) else saved
        if not isinstance(live, dict | list):
            return _overwritten(live, saved)
    load_into(live, saved)
    return live


def _overwritten(live: Any, saved: Any) -> Any:
    """`live` with the contents of `saved`, or else `saved`, which has the same type."""
    if isinstance(live, np.ndarray) and (live.shape, live.dtype) == (saved.shape, saved.dtype) and live.flags.writeable:
        live[...] = saved
    elif isinstance(live, set):
        live.clear()
        live.update(saved)
    elif isinstance(live, deque):
        live.clear()
        live.extend(saved)
    elif is_record(live) and hasattr(live, "__dict__"):
        load_into(vars(live), vars(saved))
    else:
        return saved
    return live


def _ties(module: torch.nn.Module) -> dict[str, str]:
    """For each further name of a tied parameter, its first name."""
    firsts = {id(parameter): key for key, parameter in module.named_parameters()}
    names = ((key, firsts[id(parameter)]) for key, parameter in module.named_parameters(remove_duplicate=False))
    return {key: first for key, first in names if key != first}
