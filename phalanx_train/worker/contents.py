"""Everything that a rank's checkpoint holds: the script's objects, and what exactness and export need besides."""

from collections.abc import Mapping
from typing import Any, Protocol

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from phalanx_train.checkpoint.dtensors import local
from phalanx_train.checkpoint.shard import OWN
from phalanx_train.worker import random_state
from phalanx_train.worker.ddp import find_wrappers

_WRAPPING = {"", "module", "_orig_mod"}


class Part(Protocol):
    """State that Phalanx keeps for itself, such as the position in the data."""

    def capture(self) -> Any: ...

    def reinstate(self, saved: Any, resized: bool) -> None:
        """Called once the script's objects are restored; not at all if an older checkpoint lacks this part."""


class Contents:
    def __init__(self, objects: Mapping[str, Any]) -> None:
        self.objects = objects
        self.parts: dict[str, Part] = {}
        self.wrappers = find_wrappers(objects.values())
        self.optimizers = {n: _unwrapped(o) for n, o in objects.items() if isinstance(o, torch.optim.Optimizer)}
        self.interval = 0  # the steps that `auto` plans from this snapshot to the next
        self._modules = {name: each for name, each in objects.items() if isinstance(each, torch.nn.Module)}
        self._about = {name: _about(module) for name, module in self._modules.items()}
        self._ties = {name: _ties(module) for name, module in self._modules.items()}

    @property
    def device(self) -> torch.device:
        """The accelerator that this rank trains on, as far as can be told, or else the CPU."""
        tensors = [each for each in self.objects.values() if isinstance(each, torch.Tensor)]
        tensors += [parameter for module in self._modules.values() for parameter in module.parameters()]
        default = torch.device("cuda" if torch.cuda.is_initialized() else "cpu")
        return next((tensor.device for tensor in tensors if tensor.device.type != "cpu"), default)

    def capture(self, step: int) -> dict[str, Any]:
        state = {name: state_of(each) for name, each in self.objects.items()}
        for name, module in self._modules.items():
            for key, first in self._ties[name].items():  # one object is stored once
                if {key, first} <= state[name].keys() and module.get_parameter(key) is module.get_parameter(first):
                    state[name][key] = state[name][first]
        state[OWN] = {
            "step": step,
            "interval": self.interval,
            "modules": self._about,
            "optimizers": {name: type(optimizer).__name__ for name, optimizer in self.optimizers.items()},
            "ddp": [wrapper.capture() for wrapper in self.wrappers],
            **{name: part.capture() for name, part in self.parts.items()},
            "random": random_state.capture(),  # last, since a `state_dict` may draw
        }
        return state


def state_of(saved: Any) -> Any:
    return saved if isinstance(saved, torch.Tensor) else saved.state_dict()


def buffers_in(state: Mapping[str, object], module: torch.nn.Module) -> set[str]:
    """The keys of its buffers, which wrappers may have renamed."""

    def address(value: object) -> int:
        if isinstance(value, torch.Tensor) and not is_lazy(value) and value.layout is torch.strided:
            return local(value).data_ptr()
        return 0

    named = dict(module.named_buffers(remove_duplicate=False))
    addresses = set(map(address, named.values())) - {0}
    return {key for key, value in state.items() if key in named or address(value) in addresses}


def _unwrapped(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """Accelerate's wrapper passes everything on to the real one."""
    inner = vars(optimizer).get("optimizer")
    return _unwrapped(inner) if isinstance(inner, torch.optim.Optimizer) else optimizer


def _ties(module: torch.nn.Module) -> dict[str, str]:
    """For each further name of a parameter: its first."""
    firsts = {id(parameter): key for key, parameter in module.named_parameters()}
    names = ((key, firsts[id(parameter)]) for key, parameter in module.named_parameters(remove_duplicate=False))
    return {key: first for key, first in names if key != first}


def _about(module: torch.nn.Module) -> dict[str, Any]:
    """What `phalanx export` needs, to undo the wrappers and to write what `from_pretrained` takes."""
    inner = dict(module.named_modules())
    configs = (vars(each).get("config") for key, each in inner.items() if set(key.split(".")) <= _WRAPPING)
    return {
        "wrappers": [key and f"{key}." for key, each in inner.items() if isinstance(each, DistributedDataParallel)],
        "buffers": sorted(buffers_in(module.state_dict(), module)) if any(True for _ in module.buffers()) else [],
        "config": next((config.to_json_string() for config in configs if hasattr(config, "to_json_string")), None),
    }
