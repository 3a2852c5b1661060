"""Phalanx: training that goes on through the loss of a worker or a node.

Importing this package does not import torch; asking for `State`, `recoverable` or `device_mesh` does.
"""

from typing import TYPE_CHECKING, Any

from phalanx_train.errors import PhalanxError, StaleEpochError, StateError

if TYPE_CHECKING:
    from phalanx_train.worker.exemptions import untracked
    from phalanx_train.worker.mesh import device_mesh
    from phalanx_train.worker.recovery.decorator import recoverable
    from phalanx_train.worker.state import State

__version__ = "0.3.0"
__all__ = ["PhalanxError", "StaleEpochError", "State", "StateError", "device_mesh", "recoverable", "untracked"]


def __getattr__(name: str) -> Any:
    if name == "State":
        from phalanx_train.worker.state import State

        return State
    if name == "device_mesh":
        from phalanx_train.worker.mesh import device_mesh

        return device_mesh
    if name == "recoverable":
        from phalanx_train.worker.recovery.decorator import recoverable

        return recoverable
    if name == "untracked":
        from phalanx_train.worker.exemptions import untracked

        return untracked
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
