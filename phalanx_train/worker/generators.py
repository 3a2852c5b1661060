"""The random generators that the script keeps in variables, which are saved without being given to State."""

from collections.abc import Iterable
from typing import Any

from phalanx_train.worker import random_state
from phalanx_train.worker.exemptions import is_untracked
from phalanx_train.worker.holdings import GENERATORS


class Generators:
    """A part of the checkpoint. They are known by the names that they have when the State is made."""

    def __init__(self, variables: Iterable[tuple[str, object]], held: Iterable[object]) -> None:
        saved = set(map(id, held))
        self._by_name: dict[str, Any] = {
            name: each
            for name, each in variables
            if type(each) in GENERATORS and id(each) not in saved and not is_untracked(each)
        }

    def capture(self) -> dict[str, Any]:
        return {name: random_state.of(each) for name, each in self._by_name.items()}

    def reinstate(self, saved: dict[str, Any], resized: bool) -> None:
        if not resized:  # or else two ranks might come to draw alike
            for name in saved.keys() & self._by_name.keys():
                random_state.put(self._by_name[name], saved[name])
