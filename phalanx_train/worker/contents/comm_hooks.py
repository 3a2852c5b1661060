"""The state of DDP's communication hooks, such as PowerSGD's errors, which is in no state dict."""

import inspect
from typing import Any

import torch

from phalanx_train.compat.ddp import Wrapper
from phalanx_train.errors import StateError
from phalanx_train.worker.contents import random_state
from phalanx_train.worker.contents.holdings import GENERATORS
from phalanx_train.worker.exemptions import is_untracked

_GIVEN_AGAIN = (torch.distributed.ProcessGroup, torch.nn.Module, torch.optim.Optimizer, torch.Stream)


class CommHooks:
    """The checkpoint's part for the hooks' state. It is restored after DDP's replay, which runs the hooks."""

    def __init__(self, wrappers: list[Wrapper]) -> None:
        self._wrappers = wrappers
        self._early = self._holders()

    def capture(self) -> list[dict[str, Any]]:
        """The fields of each hook's state. Refuses a hook with state that was registered after the State was made."""
        holders = self._holders()
        if late := [each for each in holders if all(each is not early for early in self._early)]:
            raise StateError(
                f"a communication hook with a {type(late[0]).__name__} was registered after the State was made, so a "
                "resume would lose that. Call register_comm_hook before phalanx.State(...), or give it "
                "phalanx.untracked(hook_state) if that may be lost"
            )
        return [{name: _plain(value) for name, value in _fields(holder).items()} for holder in holders]

    def reinstate(self, saved: list[dict[str, Any]], resized: bool) -> None:
        """Give each hook's state the saved fields, and no others."""
        for holder, fields in zip(self._holders(), saved, strict=False):
            live = _fields(holder)
            for name in live.keys() - fields.keys():
                holder.pop(name) if isinstance(holder, dict) else delattr(holder, name)
            for name, value in fields.items():
                if isinstance(live.get(name), GENERATORS):
                    random_state.put(live[name], value)
                elif isinstance(holder, dict):
                    holder[name] = value
                else:
                    setattr(holder, name, value)

    def _holders(self) -> list[Any]:
        """The objects in which the hooks can keep something: their states, and the `self` of a method."""
        hooks = (each for wrapper in self._wrappers for each in wrapper.comm_hooks)
        found = [each for hook, state in hooks for each in (state, getattr(hook, "__self__", None))]
        return [each for each in found if not is_untracked(each) and _is_data(each) and _can_hold(each)]


def _plain(value: object) -> object:
    return random_state.of(value) if isinstance(value, GENERATORS) else value


def _can_hold(holder: object) -> bool:
    return isinstance(holder, dict) or hasattr(holder, "__dict__") or bool(getattr(holder, "__slots__", ()))


def _fields(holder: Any) -> dict[str, Any]:
    fields = holder
    if not isinstance(holder, dict):
        slots = (name for kind in type(holder).__mro__ for name in vars(kind).get("__slots__", ()))
        fields = {name: getattr(holder, name) for name in slots if hasattr(holder, name)}
        fields |= getattr(holder, "__dict__", {})
    return {name: value for name, value in fields.items() if _is_data(value)}


def _is_data(value: object) -> bool:
    return not isinstance(value, _GIVEN_AGAIN) and not inspect.isroutine(value)
