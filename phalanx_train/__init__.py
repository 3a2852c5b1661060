"""Phalanx: training that goes on through the loss of a worker or a node.

Importing this package does not import torch; asking for `State` does.
"""

from typing import TYPE_CHECKING, Any

from phalanx_train.errors import PhalanxError, StaleEpochError, StateError

if TYPE_CHECKING:
    from phalanx_train.worker.state import State

__version__ = "0.1.0"
__all__ = ["PhalanxError", "StaleEpochError", "State", "StateError"]


def __getattr__(name: str) -> Any:
    if name == "State":
        from phalanx_train.worker.state import State

        return State
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
