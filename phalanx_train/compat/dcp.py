"""What the DCP adapter needs of the private names of `torch.distributed.checkpoint`, and of torch's pickles."""

import io
import pickle
import types
from typing import Any

import torch

from phalanx_train.compat.dtensors import is_dtensor

# All that a pickle of tensors, arrays and collections names. None of these runs code that the pickle could choose.
_DATA = {
    "builtins": {"complex", "dict", "float", "frozenset", "int", "list", "range", "set"},
    "collections": {"Counter", "OrderedDict", "defaultdict", "deque"},
    "numpy": {"dtype", "ndarray"},
    **{f"numpy.{core}.multiarray": {"_reconstruct", "scalar"} for core in ("core", "_core")},
    **{f"numpy.{core}.numeric": {"_frombuffer"} for core in ("core", "_core")},
    "torch": {"Size"},
    "torch._utils": {"_rebuild_tensor_v2"},
}


def caches_plans(planner: object) -> bool:
    """Whether a save planner keeps its plans for later saves, those to other storages too."""
    return bool(getattr(planner, "_enable_plan_caching", False))


def is_sharded_otherwise(tensor: torch.Tensor) -> bool:
    """Whether DCP takes it for a part of a larger tensor, though it is no DTensor."""
    if is_dtensor(tensor):
        return False
    kind = type(tensor)
    return hasattr(kind, "local_shards") or hasattr(kind, "__create_write_items__") or hasattr(tensor, "global_shape")


class _DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch.storage", "_load_from_bytes"):  # which would unpickle anything
            return _load_storage
        if name not in _DATA.get(module, ()):
            raise pickle.UnpicklingError(f"it names {module}.{name}")
        return super().find_class(module, name)


def load_plain_pickle(data: bytes) -> Any:
    """Unpickle data, and raise `UnpicklingError` at any other class or function.

    `torch.load(weights_only=True)` does that only for what `torch.save` has written.
    """
    return _DataUnpickler(io.BytesIO(data)).load()


def _load_storage(data: bytes) -> Any:
    module: Any = types.ModuleType("data_only")
    module.Unpickler, module.load = _DataUnpickler, lambda file, **options: _DataUnpickler(file, **options).load()
    return torch.load(io.BytesIO(data), pickle_module=module, weights_only=False)
