"""Attributes of the script's own objects, and globals, that are saved without being given to State."""

import weakref
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import torch

from phalanx_train.worker.contents.tracked import merged


class Variables:
    """A part of the checkpoint, for what first changes late, such as a count of epochs without progress.

    That could be refused only after hours. So the checks name it in the first steps, and it is saved from then on.
    Only what is there when the State is made can be restored, and it is known by the name that it has then.
    """

    def __init__(
        self, frames: list[FrameType], variables: Iterable[tuple[str, object]], is_own: Callable[[object], bool]
    ) -> None:
        self._globals = {str(each.f_globals.get("__name__")): each.f_globals for each in frames}
        self._owners: dict[str, weakref.ref[object]] = {}
        for name, value in variables:
            if is_own(value) and hasattr(value, "__dict__") and type(value).__weakrefoffset__:
                self._owners.setdefault(f"{name}:{type(value).__name__}", weakref.ref(value))
        self._names = {place: set(self._values(place)) for place in (*self._globals, *self._owners)}
        self._kept: dict[tuple[str, str], bool] = {}  # whether it is restored in place

    def keep(self, values: dict[str, Any], name: str, in_place: bool) -> bool:
        """Save `values[name]` from now on. False if a resume would not find it.

        One that the script assigns is not restored `in_place`: its first value may be a view of the script's data.
        """
        place = next((each for each in self._names if self._values(each) is values), None)
        if place is None or name not in self._names[place]:
            return False
        self._kept[place, name] = in_place and self._kept.get((place, name), True)
        return True

    def capture(self) -> dict[tuple[str, str], tuple[Any, bool]]:
        """Each kept variable's value, and whether it is restored in place."""
        return {
            (place, name): (self._values(place)[name], in_place)
            for (place, name), in_place in self._kept.items()
            if name in self._values(place)  # or else the script has made a new object in its owner's place
        }

    @torch.no_grad()
    def reinstate(self, saved: dict[tuple[str, str], tuple[Any, bool]], resized: bool) -> None:
        """Give the variables their saved values, and go on saving them."""
        for (place, name), (value, in_place) in saved.items():
            if name in self._names.get(place, ()):  # or else the script has been edited, and has no use for it
                values = self._values(place)
                if in_place and isinstance(values.get(name), list) and isinstance(value, list):
                    values[name][:] = value  # its first items may be views of the data too
                else:
                    values[name] = merged(values.get(name), value) if in_place else value
                self._kept[place, name] = in_place

    def _values(self, place: str) -> dict[str, Any]:
        return self._globals[place] if place in self._globals else getattr(self._owners[place](), "__dict__", {})
