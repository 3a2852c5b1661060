"""Libraries that read the rank as they load, only to keep it as `rank_zero_only.rank`. It imports no torch.

A standby has no rank yet, and a survivor may get another. So in the set-up of a recoverable script that attribute reads
the variable only when it is used, and each call of the function sets it anew.
"""

import functools
import operator
import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

HOLDERS = {  # by module: the variable
    "lightning.fabric.utilities.rank_zero": "RANK",
    "lightning_fabric.utilities.rank_zero": "RANK",
    "torchmetrics.utilities.prints": "LOCAL_RANK",
}
_PRINTERS = ("lightning_utilities.core.rank_zero", "torchmetrics.utilities.prints")  # have `rank_zero_warn` and its kin


class DeferredRank:
    """Stands for the integer in a variable, which it reads at each use."""

    def __init__(self, variable: str) -> None:
        self._variable = variable

    def __index__(self) -> int:
        return int(os.environ.get(self._variable, 0))

    def __eq__(self, other: object) -> bool:
        guarded = sys._getframe(1).f_locals.get("fn")
        if getattr(guarded, "__module__", None) in _PRINTERS:  # a standby's output is dropped, so any rank will do
            return int(os.environb.get(self._variable.encode(), 0)) == other
        return int(self) == other

    def __hash__(self) -> int:
        return int(self)

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return int, (int(self),)


def _forward(name: str) -> Callable[..., Any]:
    def method(rank: DeferredRank, *others: Any) -> Any:
        number = operator.index(rank)
        return getattr(float(number) if others and isinstance(others[0], float) else number, name)(*others)

    return method


_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "divmod", "pow", "lshift", "rshift", "and", "or", "xor")
for _name in ("lt", "le", "gt", "ge", "bool", "neg", "repr", "format", *_BINARY, *(f"r{each}" for each in _BINARY)):
    setattr(DeferredRank, f"__{_name}__", _forward(f"__{_name}__"))


def excuses_read(frame: FrameType) -> bool:
    """Whether this reader of the rank needs none: a holder as it loads, or `seed_everything`, for its message."""
    name = frame.f_globals.get("__name__")
    if name not in HOLDERS:
        return False
    reader = (
        frame.f_back.f_code.co_name if frame.f_back and frame.f_code.co_name == "_get_rank" else frame.f_code.co_name
    )
    if reader == "<module>" and (holder := frame.f_globals.get("rank_zero_only")):
        vars(holder).setdefault("rank", DeferredRank(HOLDERS[name]))  # which the module then keeps
        return True
    return reader == "seed_everything"


def set_ranks() -> None:
    """Give each holder the rank that the worker now has, unless the set-up has assigned it one."""
    assigned = _assigned()
    for name, variable in HOLDERS.items():
        if holder := _holder(name):
            holder.rank = assigned.get(name, int(os.environ.get(variable, 0)))


@functools.cache
def _assigned() -> dict[str, int]:
    ranks = {name: getattr(_holder(name), "rank", None) for name in HOLDERS}
    return {name: rank for name, rank in ranks.items() if isinstance(rank, int)}


def _holder(name: str) -> Any:
    return getattr(sys.modules.get(name), "rank_zero_only", None)
