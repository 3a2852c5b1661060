"""Loads a rank's shard into the script's objects, in place."""

import mmap
import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from phalanx_train.checkpoint.shard import Layout, Whole
from phalanx_train.checkpoint.tree import unflatten
from phalanx_train.errors import StateError
from phalanx_train.worker import random_state, sharing
from phalanx_train.worker.contents import OWN, Contents, state_of


class _Saved(NamedTuple):
    path: str
    whole: Whole


def restore(contents: Contents, fd: int) -> int:
    """Return the checkpoint's step. Every rank calls this, and it checks before it changes anything."""
    shard = memoryview(mmap.mmap(fd, 0, access=mmap.ACCESS_COPY))  # private: the vault's copy is out of reach
    os.close(fd)
    layout = Layout.read(shard)
    outline = unflatten(layout.tree(shard), lambda path: _Saved(path, layout.tensors[path]))
    targets = dict(_live_targets(contents, outline))
    device = contents.device
    for path, whole in layout.tensors.items():
        if path not in targets:
            targets[path] = whole.empty(device if whole.device == device.type else "cpu")
    state = unflatten(layout.tree(shard), targets.__getitem__)
    own = state.pop(OWN)

    with torch.no_grad():
        views = layout.views(shard)
        for path, view in views.items():
            if layout.tensors[path].group is None:
                targets[path].copy_(view)
    # Before the parameters are filled: an optimizer that steps within backward would move them.
    for wrapper, captured in zip(contents.wrappers, own["ddp"], strict=True):
        wrapper.reinstate(captured)
    with torch.no_grad():
        for group, wrapper in enumerate(contents.wrappers):
            sharing.assemble(wrapper, sharing.shares(wrapper, group, layout.tensors), views, targets)

    for name, saved in contents.objects.items():
        if not isinstance(saved, torch.Tensor):
            _load(name, saved, state[name])
    contents.interval = own["interval"]
    contents.iterators.reinstate(own["iterators"])
    random_state.reinstate(own["random"])
    return int(own["step"])


def _live_targets(contents: Contents, outline: Mapping[str, Any]) -> Iterator[tuple[str, torch.Tensor]]:
    """The script's own tensors to fill, so that no second copy of the model is made. Raises on a mismatch."""
    own, objects = outline[OWN], contents.objects
    _compare_names("State", objects, outline.keys() - {OWN})
    if len(own["ddp"]) != len(contents.wrappers):
        counts = f"{len(own['ddp'])} DDP wrappers, and the script has {len(contents.wrappers)} when it makes its State"
        raise _mismatch(f"it was saved with {counts}")
    for name, kind in contents.optimizers().items():
        if own["optimizers"].get(name) != kind:
            raise _mismatch(f"{name} is {kind} in the script, but {own['optimizers'].get(name)} in the checkpoint")
    for name, each in objects.items():
        if isinstance(each, torch.Tensor):
            yield from _match(name, each, outline[name], required=True)
        elif isinstance(each, torch.nn.Module):
            if not isinstance(outline[name], dict):
                raise _mismatch(f"{name} is a module in the script, but not in the checkpoint")
            live, parameters = state_of(each), dict(each.named_parameters(remove_duplicate=False))
            _compare_names(name, live, outline[name])
            for key, value in live.items():
                if isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value):
                    # A module may resize a buffer as it loads, so that is left to the module.
                    yield from _match(f"{name}.{key}", value, outline[name][key], required=key in parameters)


def _match(name: str, live: torch.Tensor, saved: object, required: bool) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(saved, _Saved) and (saved.whole.shape, saved.whole.torch_dtype) == (live.shape, live.dtype):
        yield saved.path, live
    elif required:
        found = f"{saved.whole.torch_dtype} {saved.whole.shape}" if isinstance(saved, _Saved) else "not a tensor"
        raise _mismatch(f"{name} is {live.dtype} {tuple(live.shape)} in the script, but {found} in the checkpoint")


def _compare_names(owner: str, live: Any, saved: Any) -> None:
    for names, where in ((set(live) - set(saved), "script"), (set(saved) - set(live), "checkpoint")):
        if names:
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            raise _mismatch(f"{owner} has {min(names)!r}{more} only in the {where}")


def _load(name: str, saved: Any, state: Any) -> None:
    try:
        saved.load_state_dict(state)
    except (ValueError, LookupError, TypeError, AssertionError, RuntimeError) as error:
        # Other RuntimeErrors may be a dead peer's or a full GPU's, which a restart can mend.
        if isinstance(error, RuntimeError) and "in loading state_dict" not in str(error):
            raise
        raise _mismatch(f"{name} refused it ({type(error).__name__}: {' '.join(str(error).split())})") from None


def _mismatch(detail: str) -> StateError:
    return StateError(f"the checkpoint does not match the script: {detail}")
