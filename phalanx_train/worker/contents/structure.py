"""What a run changes in the form of its objects, which no state dict records.

A checkpoint notes how their form differs from what it was when the State was made. So a resumed script is compared
with the script that saved it, and then given the same changes.
"""

import operator
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from phalanx_train.compat.deepspeed import is_partitioned
from phalanx_train.compat.dtensors import is_dtensor
from phalanx_train.compat.modules import (
    buffer_slots,
    is_managed_by_fsdp,
    non_persistent,
    parameter_slots,
    submodule_slots,
)
from phalanx_train.errors import StateError
from phalanx_train.shards.gather import SavedTensor
from phalanx_train.shards.kinds import Parts, is_code, name_of
from phalanx_train.worker.contents.holdings import at, label, members, places
from phalanx_train.worker.contents.optimizers import is_zero, parameters_of, unwrapped
from phalanx_train.worker.contents.tensors import fill, is_plain, version
from phalanx_train.worker.exemptions import all_untracked

_SMALL_ELEMENTS = 1024  # an unlisted buffer up to this size is always saved, since a write through `.data` is not seen
_NUMBERS = (bool, int, float)

Form = tuple[torch.Size, torch.dtype] | None  # None if it is lazy


class _Slot(NamedTuple):
    """A parameter or a buffer, as it was when the State was made."""

    tensor: Any
    form: Form
    requires_grad: bool
    version: object


class Structure:
    """Remembers the form of the State's objects as they were made, to record changes to it and to repeat them."""

    def __init__(self, objects: Mapping[str, Any], holders: Mapping[str, Any]) -> None:
        self._objects = objects
        found = dict(members(objects))
        self._kinds = {keys: _kind(each) for keys, each in found.items() if not isinstance(each, torch.Tensor)}
        self._places = dict(places(objects))
        self._rebound: list[tuple[Any, ...]] = []
        loose = nn.Module()  # the script's own references to these cannot be replaced, so they are like a module's
        for keys, each in found.items():
            if isinstance(each, torch.Tensor) and each.is_leaf and (len(keys) == 1 or each.requires_grad):
                buffer_slots(loose)[label(keys)] = each
        self._roots = {path: each for path, each in holders.items() if isinstance(each, nn.Module)} | {"__": loose}
        self._modules = {path: (module, _classes(module), dict(vars(module))) for path, module in self._walk()}
        self._slots = {
            path: {name: _Slot(each, _form(each), each.requires_grad, version(each)) for name, each in _tensors(module)}
            for path, (module, _, _) in self._modules.items()
        }
        self._optimizers = {
            path: (each, [list(group["params"]) for group in each.param_groups])
            for path, each in holders.items()
            if isinstance(each, Optimizer) and unwrapped(each) is each and not _is_local(path, holders)
        }
        self._functions = [
            (f"{path}/{name}", vars(each), name, _kind(item))
            for path, each in holders.items()
            if isinstance(each, torch.optim.lr_scheduler.LRScheduler)
            for name, item in vars(each).items()
            if is_code(item)
        ]

    def capture(self) -> dict[str, Any]:
        """A record of the changes since the State was made. Refuses a change that `rebuild` could not make."""
        record: dict[str, Any] = {
            key: {} for key in ("dropped", "training", "numbers", "slots", "requires_grad", "unlisted")
        }
        record["leaves"] = self._capture_members()
        for keys in [keys for keys, each in self._places.items() if at(self._objects, keys) is not each]:
            self._rebound.append(keys)
            del self._places[keys]  # or it would never be freed
        record["rebound"] = list(self._rebound)
        modules = dict(self._walk())
        for path, module in modules.items():
            self._capture_module(path, module, record)
        for path in self._modules.keys() - modules.keys():
            parent, _, name = path.rpartition(".")
            if parent in modules:
                record["dropped"][path] = name in submodule_slots(modules[parent])
        record["dropped"] = dict(sorted(record["dropped"].items()))
        record["groups"] = {
            path: self._capture_groups(path, modules)
            for path, (optimizer, initial) in self._optimizers.items()
            if _ids([group["params"] for group in optimizer.param_groups]) != _ids(initial)
        }
        self._note_origins(record["slots"])
        return record

    @torch.no_grad()
    def rebuild(self, record: Mapping[str, Any], device: torch.device) -> None:
        """Give the objects the saved form. From an outline, new tensors are left empty; from the state, filled."""
        for keys in record["rebound"]:
            self._release(keys)
        modules = dict(self._walk())
        for path, as_none in record["dropped"].items():
            parent, _, name = path.rpartition(".")
            if path in modules and parent in modules:
                setattr(modules[parent], name, None) if as_none else delattr(modules[parent], name)
        for path, module in modules.items():  # parents first, since `train` sets all that is below
            initial = (self._modules[path][2] if path in self._modules else {}).get("training", module.training)
            if module.training != (wanted := record["training"].get(path, initial)):
                module.train(wanted)
                module.training = wanted
        made: dict[object, Any] = {}
        for (path, name), change in record["slots"].items():
            self._rebuild_slot(_module(modules, path), path, name, change, made, device)
        for path, numbers in record["numbers"].items():
            vars(_module(modules, path)).update(numbers)
        for path, groups in record["groups"].items():
            self._rebuild_groups(path, groups, modules)

    def unlisted(self, record: Mapping[str, Any], resized: bool) -> Iterator[tuple[Any, Any]]:
        """Each buffer that is in no state dict, with what was saved of it."""
        modules = dict(self._walk()) if record["unlisted"] else {}
        for (path, name), (saved, written) in record["unlisted"].items():
            live = dict(_tensors(modules[path])).get(name) if path in modules else None
            if live is not None and (written or not resized):  # the script may have made it for this rank
                yield live if written else live.data, saved  # so that filling it does not count as a write

    def replaced(self, record: Mapping[str, Any]) -> Iterator[tuple[Any, Any]]:
        """Each tensor that `rebuild` has shaped, with what was saved of it."""
        modules = dict(self._walk()) if record["slots"] else {}
        for (path, name), change in record["slots"].items():
            if "value" in change:
                yield dict(_tensors(modules[path]))[name], change["value"]

    def set_requires_grad(self, record: Mapping[str, Any]) -> None:
        """Freeze and unfreeze the tensors as the record says."""
        modules = dict(self._walk()) if record["requires_grad"] else {}
        for (path, name), flag in record["requires_grad"].items():
            dict(_tensors(_module(modules, path)))[name].requires_grad_(flag)
        for keys in record["leaves"]:
            at(self._objects, keys).requires_grad_()

    def _release(self, keys: tuple[Any, ...]) -> None:
        """Take out of its container a value that the run has replaced, as the script may use it for something else."""
        container, each = at(self._objects, keys[:-1]), at(self._objects, keys)
        if each is not None and each is self._places.get(keys) and isinstance(container, dict | list):
            if isinstance(each, torch.Tensor) and is_dtensor(each):  # which shows how the saved one is to be split
                container[keys[-1]] = torch.empty_like(each)
            elif not any(is_dtensor(inner) for _, inner in members(each)):
                container[keys[-1]] = None
        if self._places.pop(keys, None) is not None:
            self._rebound.append(keys)

    def _walk(self) -> Iterator[tuple[str, Any]]:
        seen: set[nn.Module] = set()
        for path, root in self._roots.items():
            yield from root.named_modules(seen, path)

    def _capture_members(self) -> list[tuple[Any, ...]]:
        """Refuse a changed kind of member, and return the keys of the leaf tensors that require a gradient."""
        found = dict(members(self._objects))
        for keys, each in found.items():
            if not isinstance(each, torch.Tensor) and self._kinds.get(keys) != _kind(each):
                advice = "put it there before the State is made"
                advice += "" if is_code(each) else ", or keep its state_dict() there instead"
                raise _cannot(f"{label(keys)} has become a {type(each).__name__}", advice)
            # One that was made again stands for the first, which is what a resumed script will have.
            if isinstance(each, nn.Module) and label(keys) in self._roots:
                self._roots[label(keys)] = each
            elif isinstance(each, Optimizer) and label(keys) in self._optimizers:
                self._optimizers[label(keys)] = each, self._optimizers[label(keys)][1]
        for keys in self._kinds.keys() - found.keys():
            if (each := at(self._objects, keys)) is not None:
                raise _cannot(f"{label(keys)} has become a {type(each).__name__}", "give that a key of its own")
        for path, attributes, name, kind in self._functions:
            if _kind(attributes.get(name)) != kind:
                raise _cannot(f"{path} has become another function", "use one function that looks at the step")
        tensors = ((keys, each) for keys, each in found.items() if isinstance(each, torch.Tensor))
        return [keys for keys, each in tensors if each.requires_grad and each.is_leaf]

    def _capture_module(self, path: str, module: nn.Module, record: dict[str, Any]) -> None:
        advice = "build the whole model before the State is made, and leave that part unused until it is needed"
        if path not in self._modules:
            exempt = (each.modules() for each in all_untracked() if isinstance(each, nn.Module))
            if _tensors(module) or module not in chain.from_iterable(exempt):
                raise _cannot(f"{path} is a new submodule", advice)
            return
        (_, classes, attributes), initial = self._modules[path], self._slots[path]
        if type(module) not in classes:
            raise _cannot(f"{path} has become a {type(module).__name__}", advice)
        now = vars(module)
        if len(now) != len(attributes) or not all(map(operator.is_, now.values(), attributes.values())):
            if "training" in attributes and now["training"] != attributes["training"]:
                record["training"][path] = module.training
            if numbers := _changed_numbers(module, attributes):
                record["numbers"][path] = numbers
        kept, unlisted = 0, non_persistent(module)
        for name, each in _tensors(module):
            slot = initial.get(name)
            kept += slot is not None
            is_listed = name not in unlisted
            is_same = slot is not None and each is slot.tensor and (_form(each) == slot.form or is_partitioned(each))
            if not is_same and not (name in parameter_slots(module) and is_managed_by_fsdp(module)):
                kind = "parameter" if name in parameter_slots(module) else "buffer" if is_listed else "unlisted"
                record["slots"][path, name] = {"kind": kind, "value": each, "was": slot and slot.form}
                if each.is_leaf:
                    record["requires_grad"][path, name] = each.requires_grad
                continue
            if slot and each.requires_grad != slot.requires_grad and each.is_leaf:
                record["requires_grad"][path, name] = each.requires_grad
            if slot and not is_listed and not each.is_meta:
                written = version(each) != slot.version
                if written or (is_plain(each) and each.numel() <= _SMALL_ELEMENTS):
                    record["unlisted"][path, name] = each, written
        if kept < len(initial) and not is_managed_by_fsdp(module):
            for name in sorted(initial.keys() - dict(_tensors(module)).keys()):
                if isinstance(vars(module).get(name), torch.Tensor):  # as pruning and the old weight_norm leave it
                    raise _cannot(f"{path}.{name} is now computed by a hook", "apply that before the State is made")
                is_none = name in parameter_slots(module) or name in buffer_slots(module)
                record["slots"][path, name] = {"kind": "none" if is_none else "gone", "was": initial[name].form}

    def _note_origins(self, slots: Mapping[tuple[str, str], dict[str, Any]]) -> None:
        """Note which object each changed slot holds.

        It is that of a slot as of the State, or a new one, which several slots may share.
        """
        known = self._slots.items() if slots else ()
        origins: dict[int, object] = {id(s.tensor): (path, name) for path, own in known for name, s in own.items()}
        for serial, change in enumerate(slots.values()):
            if "value" in change:
                change["origin"] = origins.setdefault(id(change["value"]), serial)

    def _capture_groups(self, path: str, modules: Mapping[str, nn.Module]) -> list[list[object]]:
        """An optimizer's groups, with each parameter named by its slot, or else by its index as of the State."""
        optimizer, initial = self._optimizers[path]
        names: dict[int, object] = {id(each): index for index, each in enumerate(chain.from_iterable(initial))}
        names |= {id(each): (owner, name) for owner, module in modules.items() for name, each in _tensors(module)}
        if any(id(each) not in names for each in parameters_of(optimizer)):
            raise _cannot(
                f"{path} has been given a tensor that State does not hold", "pass it, or its module, to State"
            )
        return [[names[id(each)] for each in group["params"]] for group in optimizer.param_groups]

    def _rebuild_slot(
        self, module: Any, path: str, name: str, change: Any, made: dict[object, Any], device: torch.device
    ) -> None:
        slot, live = self._slots.get(path, {}).get(name), dict(_tensors(module)).get(name)
        value = change.get("value")
        form = (value.whole.shape, value.whole.torch_dtype) if isinstance(value, SavedTensor) else None
        if slot and slot.form not in (change["was"], form) and not isinstance(value, torch.Tensor):
            raise mismatch(f"{path}.{name} began as {slot.form} in the script, but {change['was']} in the checkpoint")
        if value is None:
            if change["kind"] == "none":
                setattr(module, name, None)
            elif live is not None:
                module.__delitem__(name) if isinstance(module, nn.ParameterDict) else delattr(module, name)
            return
        origin = change["origin"]
        if isinstance(origin, tuple):
            if origin[1] not in self._slots.get(origin[0], {}):
                raise mismatch(f"{'.'.join(origin)} is only in the checkpoint")
            tensor = self._slots[origin[0]][origin[1]].tensor
        else:
            tensor = made.get(origin, None if slot and live is slot.tensor else live)
        tensor = made[origin] = _shaped(tensor, value, live, change["kind"] == "parameter", device)
        if tensor is live:
            return
        if change["kind"] != "parameter":
            vars(module).pop(name, None)
            buffer_slots(module)[name] = tensor
            if change["kind"] == "unlisted":
                non_persistent(module).add(name)
        elif isinstance(module, nn.ParameterDict):
            module[name] = tensor
        elif isinstance(module, nn.ParameterList) and name == str(len(module)):
            module.append(tensor)
        else:
            setattr(module, name, tensor)

    def _rebuild_groups(self, path: str, groups: list[list[Any]], modules: Mapping[str, nn.Module]) -> None:
        if path not in self._optimizers:
            raise mismatch(f"{path} is an optimizer only in the checkpoint")
        optimizer, initial = self._optimizers[path]
        known: dict[object, Any] = dict(enumerate(chain.from_iterable(initial)))
        known |= {(owner, name): each for owner, module in modules.items() for name, each in _tensors(module)}
        if missing := [name for group in groups for name in group if name not in known]:
            raise mismatch(f"{path} has the parameter {missing[0]} only in the checkpoint")
        del optimizer.param_groups[len(groups) :]
        for group, names in zip(optimizer.param_groups, groups, strict=False):
            group["params"][:] = [known[name] for name in names]
        for names in groups[len(optimizer.param_groups) :]:  # their settings come with the state dict
            optimizer.add_param_group(optimizer.param_groups[0] | {"params": [known[name] for name in names]})


def mismatch(detail: str) -> StateError:
    """The error for a checkpoint that does not match the script."""
    return StateError(f"the checkpoint does not match the script: {detail}")


def _cannot(change: str, advice: str) -> StateError:
    return StateError(f"{change} since the State was made, and a resume could not repeat that; {advice}")


def _changed_numbers(module: nn.Module, initial: Mapping[str, Any]) -> dict[str, Any]:
    """The numbers that have changed in a module's public attributes, such as a dropout's `p` or a count of calls.

    Where an attribute that is no number has changed too, an int or a bool may describe that, as the length of a cache
    does. It is then left out, so that the module builds both again.
    """
    if type(module).__module__.startswith(("torch.nn.parallel.", "torch._dynamo.")):
        return {}
    changed = {key: each for key, each in vars(module).items() if key not in initial or each is not initial[key]}
    changed = {key: each for key, each in changed.items() if key != "training" and not is_code(each)}
    kinds = _NUMBERS if all(type(each) in _NUMBERS for each in changed.values()) else (float,)
    return {key: each for key, each in changed.items() if type(each) in kinds and not key.startswith("_")}


def _shaped(tensor: Any, value: Any, live: Any, is_parameter: bool, device: torch.device) -> Any:
    """`tensor`, or a new one, with the form of `value`, and with its bits if it is no outline."""
    if isinstance(value, Parts):  # it cannot be built until its parts are read
        value = torch.empty(0) if tensor is None else tensor
    elif isinstance(value, SavedTensor):
        whole = value.whole
        if tensor is not None and _form(tensor) == (whole.shape, whole.torch_dtype):
            return tensor
        if whole.shards is not None:
            if live is None or _form(live) != (whole.shape, whole.torch_dtype):
                raise mismatch(f"{value.path} was a DTensor, and the script has no tensor that shows how to split it")
            return live
        beside = device if live is None or live.device.type != whole.device else live.device
        value = whole.empty(beside if beside.type == whole.device else "cpu")
    if tensor is value:
        return tensor
    if tensor is not None and is_lazy(tensor):
        tensor.materialize(value.shape, value.device, value.dtype)
    if tensor is not None and _form(tensor) == _form(value) and is_plain(tensor) == is_plain(value):
        fill(tensor, value)
    elif tensor is not None and is_plain(tensor) and is_plain(value):
        tensor.grad, tensor.data = None, value
    else:
        return nn.Parameter(value, requires_grad=False) if is_parameter else value
    return tensor


def _module(modules: Mapping[str, nn.Module], path: str) -> nn.Module:
    if path not in modules:
        raise mismatch(f"the module {path} is only in the checkpoint")
    return modules[path]


def _tensors(module: nn.Module) -> list[tuple[str, Any]]:
    return [pair for pair in (*parameter_slots(module).items(), *buffer_slots(module).items()) if pair[1] is not None]


def _form(tensor: torch.Tensor) -> Form:
    try:
        return tensor.shape, tensor.dtype
    except RuntimeError:  # it is lazy, or nested. Asking first would double the cost
        return None


def _classes(module: nn.Module) -> tuple[object, ...]:
    """The classes that a module may have: its own, and the one that it changes to if it is lazy."""
    return type(module), getattr(type(module), "cls_to_become", None)


def _kind(each: Any) -> object:
    return (name_of(each), getattr(each, "__code__", None)) if is_code(each) else type(each)


def _ids(groups: list[list[torch.Tensor]]) -> list[list[int]]:
    return [list(map(id, group)) for group in groups]


def _is_local(path: str, holders: Mapping[str, Any]) -> bool:
    """Whether it is the optimizer of one rank's share, which its owner keeps in step with its own groups."""
    owner = holders.get(path.rpartition("/")[0])
    return isinstance(owner, Optimizer) and is_zero(owner) and unwrapped(owner) is owner
