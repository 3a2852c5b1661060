"""Everything that a rank's checkpoint holds: the script's objects, and what exactness needs besides."""

from collections.abc import Mapping
from typing import Any

import torch

from phalanx_train.worker import random_state
from phalanx_train.worker.ddp import find_wrappers
from phalanx_train.worker.loaders import Iterators

OWN = "__phalanx__"


class Contents:
    def __init__(self, objects: Mapping[str, Any]) -> None:
        self.objects = objects
        self.wrappers = find_wrappers(objects.values())
        self.iterators = Iterators(objects)
        self.interval = 0  # the steps that `auto` plans from this snapshot to the next

    @property
    def device(self) -> torch.device:
        """The accelerator that this rank trains on, as far as can be told, or else the CPU."""
        tensors = [each for each in self.objects.values() if isinstance(each, torch.Tensor)]
        tensors += [p for each in self.objects.values() if isinstance(each, torch.nn.Module) for p in each.parameters()]
        default = torch.device("cuda" if torch.cuda.is_initialized() else "cpu")
        return next((tensor.device for tensor in tensors if tensor.device.type != "cpu"), default)

    def optimizers(self) -> dict[str, str]:
        objects = self.objects.items()
        return {name: type(each).__name__ for name, each in objects if isinstance(each, torch.optim.Optimizer)}

    def capture(self, step: int) -> dict[str, Any]:
        state = {name: state_of(each) for name, each in self.objects.items()}
        state[OWN] = {
            "step": step,
            "interval": self.interval,
            "optimizers": self.optimizers(),
            "ddp": [wrapper.capture() for wrapper in self.wrappers],
            "iterators": self.iterators.capture(),
            "random": random_state.capture(),  # last, since a `state_dict` may draw
        }
        return state


def state_of(saved: Any) -> Any:
    return saved if isinstance(saved, torch.Tensor) else saved.state_dict()
