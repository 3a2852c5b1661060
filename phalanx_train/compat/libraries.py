"""What other libraries keep for a whole process, and a worker must forget to train again. It imports none of them."""

import gc
import sys
import threading
from collections.abc import Iterable
from types import FunctionType
from typing import Any

_SINGLETONS = ("PartialState", "AcceleratorState", "GradientState")


def singletons() -> list[dict[str, Any]]:
    """The dicts in which accelerate keeps the ranks, the settings and the gradients' state. Empty ones are unset."""
    module = sys.modules.get("accelerate.state")
    found = (getattr(getattr(module, name, None), "_shared_state", None) for name in _SINGLETONS)
    return [each for each in found if isinstance(each, dict)]


def forget() -> str:
    """Have the libraries find the next epoch's groups as they found the first's. Returns why one cannot, or ""."""
    if getattr(sys.modules.get("deepspeed.comm.comm"), "cdb", None) is not None:
        return "the function used DeepSpeed, which keeps its groups and counters for the life of a process"
    for each in singletons():
        each.clear()
    return ""


def forget_defaults(groups: Iterable[object]) -> None:
    """Take old default groups out of functions' default arguments.

    `group=dist.group.WORLD` keeps one if its module is imported while there is one, as accelerate imports DeepSpeed.
    Imported before that, it would have had None, which stands for the default group of the moment.
    """
    old = set(map(id, groups))
    for each in gc.get_objects() if old else ():
        if type(each) is FunctionType:
            if each.__defaults__ and not old.isdisjoint(map(id, each.__defaults__)):
                each.__defaults__ = tuple(None if id(value) in old else value for value in each.__defaults__)
            if named := each.__kwdefaults__:
                named.update({name: None for name, value in named.items() if id(value) in old})


def end_idle_threads() -> None:
    """End the thread that tqdm leaves after a progress bar, since it would prevent a fork. The next bar starts one."""
    for thread in threading.enumerate():
        if type(thread).__module__ == "tqdm._monitor":
            thread.exit()  # type: ignore[attr-defined]


def is_shared_value(value: object) -> bool:
    """Whether it is a `multiprocessing.Value` or `Array`."""
    return type(value).__module__ == "multiprocessing.sharedctypes"


def summary_of(value: Any) -> object:
    """What tells that an object in native code has changed; None for any object that is not known here."""
    if is_shared_value(value):
        return bytes(value.get_obj() if hasattr(value, "get_obj") else value)
    if (type(value).__module__, type(value).__name__) == ("tokenizers", "Tokenizer"):  # all of it takes too long
        return value.get_vocab_size(with_added_tokens=False), len(value.get_added_tokens_decoder())
    return None
