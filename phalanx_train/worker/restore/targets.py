"""Matches a checkpoint with the script's objects, and finds a tensor to fill for each one that was saved."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from phalanx_train.compat.dtensors import empty_beside, is_dtensor
from phalanx_train.shards.gather import SavedTensor, Shard
from phalanx_train.shards.kinds import TENSOR_KINDS, Parts, tensor_parts
from phalanx_train.shards.layout import OWN, TensorMetadata
from phalanx_train.worker.contents.engines import EngineState
from phalanx_train.worker.contents.holdings import at, label, members
from phalanx_train.worker.contents.optimizers import parameters_of
from phalanx_train.worker.contents.structure import mismatch
from phalanx_train.worker.contents.tensors import buffers_in, has_default_state_dict, is_plain, is_writable
from phalanx_train.worker.contents.tracked import TrackedObjects, state_of


class Targets:
    """The tensors to load into, by path: the script's own where it has them, so that the model is not copied."""

    def __init__(self, tracked: TrackedObjects, home: Shard, resized: bool) -> None:
        """Gives the objects the form that they were saved in, and raises on a mismatch."""
        self.tensors: dict[str, torch.Tensor] = {}
        self.parameters: list[str] = []
        outline, device = home.outline(), tracked.device
        for engine in tracked.engines:
            engine.check(outline.get(engine.name, {}), resized)
        _compare_kinds(tracked, outline)
        if record := outline[OWN].get("structure"):
            tracked.structure.rebuild(record, device)
            for live, saved in tracked.structure.unlisted(record, resized):
                self._match("", live, saved, required=False)
        for keys, each in members(tracked.objects):
            name, saved = label(keys), at(outline, keys)
            if isinstance(each, torch.Tensor):
                self._match(name, each, saved, required=len(keys) == 1)
                self.parameters += _paths(saved) if each.requires_grad else []
            elif saved is None:  # the script has since taken it out of its dict
                continue
            elif isinstance(each, torch.nn.Module):
                self._match_module(name, each, saved)
            elif isinstance(each, EngineState):
                self._match_engine(each, saved, home if resized and each.is_partitioned else None)
            elif optimizer := tracked.optimizers.get(name):
                self._match_optimizer(optimizer, saved)
            elif any(found.whole.shards is not None for found, _ in _pairs(saved, None)):
                for found, live in _pairs(saved, state_of(each)):
                    if found.whole.shards is not None and isinstance(live, torch.Tensor):
                        self._match(found.path, live, found, required=True)
        for live, saved in tracked.structure.replaced(record) if record else ():
            if getattr(saved, "path", "") not in self.tensors:
                self._match("", live, saved, required=False)
        for path, whole in home.layout.tensors.items():
            if path not in self.tensors:
                if whole.shards is not None:
                    raise mismatch(f"{path} was a DTensor, and the script has no tensor that shows how to split it")
                self.tensors[path] = whole.empty(device if whole.device == device.type else "cpu")

    def _match_module(self, name: str, module: torch.nn.Module, saved: object) -> None:
        if not isinstance(saved, dict):
            raise mismatch(f"{name} is a module in the script, but not in the checkpoint")
        live = module.state_dict(keep_vars=True) if has_default_state_dict(module) else state_of(module)
        buffers = buffers_in(live, module)
        _compare_names(name, live, saved)
        for key, value in live.items():
            if isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value):
                # A module may resize a buffer or its extra state as it loads, so that is left to the module.
                is_parameter = key not in buffers and not key.endswith("_extra_state")
                self._match(f"{name}.{key}", value, saved[key], required=is_parameter)
                self.parameters += _paths(saved[key]) if is_parameter else []

    def _match_optimizer(self, optimizer: torch.optim.Optimizer, saved: Any) -> None:
        """Make the tensors of an optimizer's sharded state. A new one has none, so its parameters show the split."""
        for index, parameter in zip(parameters_of(saved), parameters_of(optimizer), strict=False):
            for (path, whole), _ in _pairs(saved.get("state", {}).get(index), None):
                if (target := _beside(parameter, whole)) is not None:
                    self.tensors[path] = target

    def _match_engine(self, engine: EngineState, saved: Any, old: Shard | None) -> None:
        """The tensors of an `old` partitioning stay in their shard, from where the engine copies what it needs."""
        for found, live in _pairs(saved, engine.state_dict()):
            if old:
                self.tensors[found.path] = old.views[found.path]
            elif isinstance(live, torch.Tensor):
                self._match(found.path, live, found, required=False)

    def _match(self, name: str, live: torch.Tensor, saved: object, required: bool) -> None:
        if isinstance(saved, SavedTensor) and (saved.whole.shape, saved.whole.torch_dtype) == (live.shape, live.dtype):
            if is_writable(live) and (is_plain(live) or tensor_parts(live) is None):
                self.tensors[saved.path] = live
        elif isinstance(saved, Parts) and saved.kind in TENSOR_KINDS:
            parts = tensor_parts(live)
            if parts is not None and parts.kind == saved.kind:
                if required and saved.form and saved.form[0] != parts.form[0]:
                    raise mismatch(f"{name} is {parts.form[0]} in the script, but {saved.form[0]} in the checkpoint")
                for key, inner in parts.items() if saved.kind != "sparse" else ():
                    self._match(f"{name}.{key}", inner, saved.get(key), required)
            elif required and live.numel():  # an empty one keeps the place of one that the run has made
                raise mismatch(f"{name} is a {saved.name or saved.kind} tensor only in the checkpoint")
        elif required:
            found = (
                f"{saved.whole.torch_dtype} {saved.whole.shape}" if isinstance(saved, SavedTensor) else "not a tensor"
            )
            raise mismatch(f"{name} is {live.dtype} {tuple(live.shape)} in the script, but {found} in the checkpoint")


def _paths(saved: object) -> list[str]:
    return [each.path for each, _ in _pairs(saved, None)]


def _beside(parameter: torch.Tensor, whole: TensorMetadata) -> torch.Tensor | None:
    if not is_dtensor(parameter):
        return None if whole.shards is None else whole.empty(parameter.device)
    if whole.shape == parameter.shape and (whole.shape or whole.shards is not None):
        return torch.empty_like(parameter, dtype=whole.torch_dtype)
    return None if whole.shards is None else empty_beside(parameter, whole.shape, whole.torch_dtype, whole.shards)


def _pairs(saved: object, live: Any) -> Iterator[tuple[SavedTensor, object]]:
    """Each saved tensor, with what is in its place in `live`."""
    if isinstance(saved, SavedTensor):
        yield saved, live
    elif isinstance(saved, dict | list | tuple):
        theirs = live if isinstance(live, dict) else dict(enumerate(live if isinstance(live, list | tuple) else ()))
        for key, item in saved.items() if isinstance(saved, dict) else enumerate(saved):
            yield from _pairs(item, theirs.get(key))


def _compare_kinds(tracked: TrackedObjects, outline: Mapping[str, Any]) -> None:
    own = outline[OWN]
    if "dcp" in own:
        raise mismatch("it was saved through phalanx_train.dcp, and the script uses a State")
    _compare_names("State", tracked.objects, outline.keys() - {OWN})
    if len(own["ddp"]) != (len(tracked.wrappers) if "structure" in own else tracked.direct_wrappers):
        counts = f"{len(own['ddp'])} DDP wrappers, and the script has {len(tracked.wrappers)} when it makes its State"
        raise mismatch(f"it was saved with {counts}")
    for name, optimizer in tracked.optimizers.items():
        if own["optimizers"].get(name) != (kind := type(optimizer).__name__):
            raise mismatch(f"{name} is {kind} in the script, but {own['optimizers'].get(name)} in the checkpoint")


def _compare_names(owner: str, live: Any, saved: Any) -> None:
    for names, where in ((set(live) - set(saved), "script"), (set(saved) - set(live), "checkpoint")):
        if names:
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            raise mismatch(f"{owner} has {min(names)!r}{more} only in the {where}")
