"""What torch keeps under private names that a worker must put back or forget, to train again in another epoch."""

import contextlib
import functools
import gc
import sys
from collections.abc import Callable
from typing import Any

import torch

_TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
_LIMITS = ("recompile_limit", "accumulated_recompile_limit", "cache_size_limit", "accumulated_cache_size_limit")

_original_limits: dict[str, int] = {}  # while compiled code of an earlier epoch is kept


def hooks() -> list[dict[Any, Any]]:
    """The registries of the hooks on all modules and all optimizers."""
    modules = (sys.modules["torch.nn.modules.module"], sys.modules["torch.optim.optimizer"])
    named = (each for module in modules for each in vars(module).items())
    return [each for name, each in named if name.startswith("_global_") and isinstance(each, dict)]


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    """The memory of a dense tensor; None for any other, and for a subclass that wraps others."""
    if not hasattr(type(tensor), "__tensor_flatten__"):
        with contextlib.suppress(RuntimeError, NotImplementedError), torch._C.DisableTorchFunctionSubclass():
            return None if tensor.is_meta or tensor.is_nested else tensor.untyped_storage()
    return None


def keep_tensor(tensor: torch.Tensor) -> tuple[list[object], Callable[[], None]]:
    """What a tensor holds, and a function that puts back all but its values: device, dtype, gradient, hooks."""
    if tensor.grad_fn is not None:
        return [], lambda: None
    with torch._C.DisableTorchFunctionSubclass():
        has_data = storage_of(tensor) is not None and not tensor.is_inference()
        data, grad, requires_grad = tensor.data if has_data else None, tensor.grad, tensor.requires_grad
        registries = {name: getattr(tensor, name) for name in _TENSOR_HOOKS}

    def put_back() -> None:
        with torch._C.DisableTorchFunctionSubclass():
            tensor.grad = None
            if data is not None and not (tensor.dtype == data.dtype and _is_same_view(tensor.data, data)):
                tensor.requires_grad = False
                tensor.data = data
            if tensor.requires_grad != requires_grad:
                tensor.requires_grad = requires_grad
            tensor.grad = grad
            for name, registry in registries.items():
                if registry is None and getattr(tensor, name):
                    getattr(tensor, name).clear()

    return [grad, *registries.values()], put_back


def _is_same_view(tensor: torch.Tensor, other: torch.Tensor) -> bool:
    places = [(each.storage_offset(), each.shape, each.stride()) for each in (tensor, other)]
    return tensor.untyped_storage() is other.untyped_storage() and places[0] == places[1]


def default_device() -> torch.device | None:
    """What `torch.set_default_device` was last given. The public way to ask makes a tensor there."""
    context = getattr(getattr(torch, "_GLOBAL_DEVICE_CONTEXT", None), "device_context", None)
    return context.device if context else None


def _precision_switches() -> list[Any]:
    backends: Any = torch.backends
    if not hasattr(backends, "fp32_precision"):
        return []
    return [
        backends,
        backends.cudnn,
        backends.cudnn.conv,
        backends.cudnn.rnn,
        backends.cuda.matmul,
        backends.mkldnn.matmul,
    ]


def precisions() -> tuple[Any, ...]:
    """Which float32 operations may use TF32. From torch 2.9 on, the old getters raise after the new setters."""
    older: Any = None
    with contextlib.suppress(RuntimeError):
        older = torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32
    return older, [each.fp32_precision for each in _precision_switches()]


def set_precisions(kept: tuple[Any, ...]) -> None:
    """Put back what `precisions` returned."""
    older, newer = kept
    if older:
        torch.set_float32_matmul_precision(older[0])
        torch.backends.cudnn.allow_tf32 = older[1]
    for switch, value in zip(_precision_switches(), newer, strict=True):
        switch.fp32_precision = value


def forget_meshes() -> None:
    """Empty the caches and registries that refer to device meshes, and so to their groups, or to sharded modules."""
    for name, module in list(sys.modules.items()):
        if name.startswith(("torch.distributed.tensor.", "torch.distributed.device_mesh")):
            for clear in _caches(module):
                clear()
    if api := sys.modules.get("torch.distributed.tensor._api"):
        _in_each_training_thread(functools.partial(_forget_shardings, api))
        vars(sys.modules["torch.distributed.tensor._random"])["_rng_tracker"] = None
    if meshes := sys.modules.get("torch.distributed.device_mesh"):
        meshes._mesh_resources.__init__()
    if states := sys.modules.get("torch.distributed._composable_state"):
        states._module_state_mapping.clear()


def _forget_shardings(api: Any) -> None:
    """Empty the calling thread's caches of how operators are sharded."""
    cache = api.DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding
    getattr(cache, "cache", cache).cache_clear()  # in torch 2.6 only the inner one has it
    getattr(torch._C, "_clear_DTensor_sharding_propagator_cache", lambda: None)()


def _in_each_training_thread(work: Callable[[], None]) -> None:
    """Call it in this thread, and in the one in which autograd runs the backward passes of each GPU that is in use."""
    work()
    for gpu in range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ():
        if torch.cuda.memory_reserved(gpu):
            with torch.inference_mode(False), torch.enable_grad():
                leaf = torch.zeros(1, device=torch.device("cuda", gpu), requires_grad=True)
                leaf.register_hook(lambda _: work())
                leaf.sum().backward()


def forget_leaked_specs() -> None:
    """Part the sharding specs that torch 2.11 never frees from their meshes. A DTensor that is left may need them."""
    if api := sys.modules.get("torch.distributed.tensor._api"):
        schemas = sys.modules["torch.distributed.tensor._op_schema"]
        kinds, objects = (api.DTensorSpec, getattr(schemas, "OpSpec", None)), gc.get_objects()
        if not any(issubclass(type(each), api.DTensor) for each in objects):
            for spec in (each for each in objects if type(each) in kinds):
                vars(spec).pop("mesh", None)


@functools.cache
def _caches(module: Any) -> list[Callable[[], None]]:
    """What empties a module's caches: its dicts that are named so, and its cached functions and methods."""
    dicts = [each for name, each in vars(module).items() if name.endswith("_cache") and isinstance(each, dict)]
    own = [each for each in vars(module).values() if getattr(each, "__module__", None) == module.__name__]
    methods = (
        getattr(each, "__func__", each) for kind in own if isinstance(kind, type) for each in vars(kind).values()
    )
    cached = (each for each in (*own, *methods) if hasattr(each, "cache_info") and not isinstance(each, type))
    return [*(each.clear for each in dicts), *(each.cache_clear for each in cached)]


def compiles() -> int:
    """How many graphs `torch.compile` has made."""
    utils = sys.modules.get("torch._dynamo.utils")
    return int(utils.counters["stats"]["unique_graphs"]) if utils else 0


def allow_recompiles(before: int) -> None:
    """See that no epoch's compiled code counts towards the next one's limits, past which a model runs uncompiled.

    Code that was compiled in one epoch is kept, and the limits are doubled. If a later epoch has compiled more, as
    it does for a model that is made anew, all is forgotten. `before` is `compiles()` as the epoch began.
    """
    if compiles() > before and _original_limits:
        forget_compiled()
    elif compiles() > before:
        config = sys.modules["torch._dynamo.config"]
        _original_limits.update({name: getattr(config, name) for name in _LIMITS if hasattr(config, name)})
        for name, limit in _original_limits.items():
            setattr(config, name, 2 * limit)


def forget_compiled() -> None:
    """Forget all compiled code. Compiling it again is quick, since the caches on disk stay."""
    if compiles():  # or else, on a GPU, the reset would take seconds to import inductor
        config = sys.modules["torch._dynamo.config"]
        torch.compiler.reset()
        for name, limit in _original_limits.items():
            setattr(config, name, limit)
        _original_limits.clear()
