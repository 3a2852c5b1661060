"""Tells the user which of a relaunched script's settings, such as its learning rate, the checkpoint overrides."""

import json
import logging
import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import xxhash

from phalanx_train.shards.kinds import is_record
from phalanx_train.worker.contents.holdings import is_stateful, label
from phalanx_train.worker.contents.tracked import TrackedObjects

log = logging.getLogger(__name__)

_MAX_SETTINGS = 1000
_MAX_NAMED = 12
_MAX_DEPTH = 3
_MAX_NUMBERS = 16  # a longer list is data
_TEXT = "text:"


class Overrides:
    """A part of the checkpoint: the settings with which the run began.

    They tell a setting that the user has changed from one that training has, such as a scheduler's count of steps.
    """

    def __init__(self, tracked: TrackedObjects) -> None:
        """Note the settings that the script asks for. It must be made before the restore."""
        self._tracked = tracked
        self._asked = settings_of(tracked)
        self._first = json.dumps(self._asked)  # as text, which costs a snapshot less than a dict
        self._is_recorded = False

    def capture(self) -> str:
        """The settings with which the run began, as JSON."""
        return self._first

    def reinstate(self, saved: str, resized: bool) -> None:
        """Take over the settings with which the saved run began."""
        self._first, self._is_recorded = saved, True

    def report(self) -> None:
        """Warn, on rank 0, of each setting that another launch's checkpoint has just overridden."""
        now = settings_of(self._tracked)
        if not self._is_recorded:  # by release 0.2, so only an optimizer's settings can be told from its state
            groups = tuple(f"{name}.param_groups" for name in self._tracked.optimizers)
            kept = {name: value for name, value in now.items() if name.startswith(groups)}
            self._first = json.dumps(self._asked | kept)
        if (text := describe(self._asked, json.loads(self._first), now)) and os.environ.get("RANK", "0") == "0":
            log.warning("phalanx: the checkpoint overrides these settings of the script: %s", text)


def describe(asked: Mapping[str, str], first: Mapping[str, str], now: Mapping[str, str]) -> str:
    """The settings that the script has changed since the run began, and that the restore has not left as asked."""
    changed = [name for name, value in asked.items() if first.get(name, value) != value != now.get(name, value)]
    parts = [
        name if _TEXT in asked[name] + now[name] else f"{name} is {now[name]}, not {asked[name]}"
        for name in changed[:_MAX_NAMED]
    ]
    return "; ".join(parts + ([f"and {len(changed) - _MAX_NAMED} more"] if len(changed) > _MAX_NAMED else []))


def settings_of(tracked: TrackedObjects) -> dict[str, str]:
    """By name: the numbers and strings in optimizers' groups, in schedulers and the like, and in plain containers."""
    found: dict[str, str] = {}
    for name, optimizer in tracked.optimizers.items():
        for index, group in enumerate(optimizer.param_groups):
            values = {key: value for key, value in group.items() if key not in ("params", "param_names", "initial_lr")}
            if (rate := group.get("initial_lr", group.get("lr"))) is not None:  # a scheduler moves `lr` itself
                values["lr"] = rate.item() if isinstance(rate, torch.Tensor) and rate.numel() == 1 else rate
            found |= _flatten(f"{name}.param_groups[{index}]", values, 1)
    for keys, each in tracked.members.items():
        if is_stateful(each) and not isinstance(each, torch.nn.Module | torch.optim.Optimizer):
            found |= _flatten(label(keys), getattr(each, "__dict__", {}), 1)
    for name, each in tracked.objects.items():
        if isinstance(each, dict) and not is_stateful(each):
            found |= _flatten(name, each, _MAX_DEPTH)
    return dict(list(found.items())[:_MAX_SETTINGS])


def _flatten(name: str, value: Any, depth: int) -> Iterator[tuple[str, str]]:
    if isinstance(value, str):  # it may be a secret, so it is never shown
        yield name, _TEXT + xxhash.xxh3_64_hexdigest(value.encode(errors="replace"))
    elif _is_number(value) or (
        isinstance(value, list | tuple) and 0 < len(value) <= _MAX_NUMBERS and all(map(_is_number, value))
    ):
        yield name, str(value)
    elif depth and len(items := value if isinstance(value, dict) else _fields(value)) <= _MAX_SETTINGS:
        for key, item in items.items():
            if isinstance(key, str) and not key.startswith("_") and key != "base_lrs":  # the optimizer's, again
                yield from _flatten(f"{name}.{key}", item, depth - 1)


def _fields(value: object) -> dict[str, Any]:
    return getattr(value, "__dict__", {}) if is_record(value) else {}


def _is_number(value: object) -> bool:
    return value is None or isinstance(value, float) or (isinstance(value, int) and abs(value) < 1 << 64)
