"""The features that rest on private names of torch, and what happens to each where a torch lacks one."""

import functools
import importlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from phalanx_train.compat import versions
from phalanx_train.errors import StateError


class Missing(NamedTuple):
    """A private name that this torch lacks, and what follows for the feature that needs it."""

    feature: str
    name: str
    consequence: str
    refuses: bool  # a script that needs it is refused; or else the job runs without it

    def __str__(self) -> str:
        return f"torch {torch.__version__} has no {self.name}, so {self.consequence}"


@dataclass(frozen=True)
class Feature:
    """Something that Phalanx does with private names of torch.

    `names` are `module:attribute`. `attributes` are those of an instance, which `sample` makes if that is cheap.
    """

    title: str
    consequence: str
    names: tuple[str, ...]
    attributes: tuple[str, ...] = ()
    sample: Callable[[], object] | None = None
    refuses: bool = False
    since: tuple[int, int] = (0, 0)  # an older torch is known to lack the names, and gets no notice

    @functools.cached_property
    def missing(self) -> Missing | None:
        """The first of its names that this torch lacks; None if it has them all."""
        if name := next((each for each in self.names if not _exists(each)), None):
            return self._without(name.replace(":", "."))
        return self.missing_in(self.sample()) if self.sample else None

    def missing_in(self, instance: object) -> Missing | None:
        """The first of its attributes that the instance lacks; None if it has them all."""
        name = next((each for each in self.attributes if not hasattr(instance, each)), None)
        return self._without(f"{type(instance).__name__}.{name}") if name else None

    def require(self, *instances: object) -> None:
        """Raise `StateError` unless torch, and each of the instances, has all the names."""
        if lack := self.missing or next(filter(None, map(self.missing_in, instances)), None):
            raise StateError(str(lack))

    def _without(self, name: str) -> Missing:
        return Missing(self.title, name, self.consequence, self.refuses)


def _exists(name: str) -> bool:
    module, _, path = name.partition(":")
    try:
        functools.reduce(getattr, path.split("."), importlib.import_module(module))
    except (ImportError, AttributeError):
        return False
    return True


def _within(owner: str, names: Iterable[str]) -> tuple[str, ...]:
    return tuple(owner + name for name in names)


def loader_iterator() -> object:
    """An iterator over an empty `DataLoader`, to look at its class and attributes."""
    with torch.device("cpu"):  # whatever the script has made the default. Nor may this draw from its generator
        return iter(torch.utils.data.DataLoader([], generator=torch.Generator()))  # type: ignore[arg-type]


_OTHER_RELEASE = "Use a release of torch that this Phalanx is tested with, or a newer Phalanx"

FENCE = Feature(
    "the collective fence",
    "collectives are neither fenced nor counted, as under --no-fence",
    _within("torch._C:", ("_dispatch_get_all_op_names", "_dispatch_keyset_full_after", "DispatchKey.BackendSelect")),
)
GROUP_TIMEOUTS = Feature(
    "the groups' timeouts",
    "a collective that times out counts as a crash of the rank that waited, and not as a hang of the one that is late",
    (
        "torch.distributed.distributed_c10d:_world.pg_map",
        *_within("torch.distributed:ProcessGroup.", ("_device_types", "_get_backend")),
    ),
)
DEFAULT_GROUP = Feature(
    "the default group's store",
    "a script can make the default process group only once, and only at MASTER_ADDR and MASTER_PORT, as under torchrun",
    ("torch.distributed.rendezvous:_create_c10d_store", "torch.distributed.distributed_c10d:_update_default_pg"),
)
FILE_TIMER = Feature(
    "file timers",
    "a file timer that expires kills the launcher as well as the worker, as under torchrun",
    ("torch.distributed.elastic.timer:FileTimerServer._reap_worker",),
)
LOADER_SIGNALS = Feature(
    "SIGTERM in a loader's workers",
    "a SIGTERM to every process kills a DataLoader's workers, and the steps since the last snapshot may be lost",
    _within("torch.utils.data._utils.", ("signal_handling:_set_worker_signal_handlers", "worker:_worker_loop")),
)
SAVED_FILES = Feature(
    "the drill's view of torch.save",
    "`phalanx drill` cannot see which files torch.save writes",
    ("torch.serialization:_open_zipfile_writer",),
)
COMPILE_CACHES = Feature(
    "compile caches",
    "compile caches do not travel, and a spare or a replacement compiles anew",
    _within(
        "torch.compiler._cache:",
        (
            *("CacheArtifactManager.record_artifact", "CacheArtifactFactory.encode_create"),
            *("AppendingByteSerializer", "_serialize_single_cache"),
        ),
    ),
    since=(2, 8),
)
MODULES = Feature(
    "State",
    f"State cannot tell what a module holds or when a tensor changes. {_OTHER_RELEASE}",
    ("torch:Tensor._version", "torch.utils._pytree:tree_map_only"),
    (
        *("_save_to_state_dict", "_load_from_state_dict"),
        *("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set"),
        *("_state_dict_hooks", "_state_dict_pre_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"),
    ),
    torch.nn.Module,
    refuses=True,
)
DDP = Feature(
    "DDP in a State",
    f"State cannot tell what DDP reduces, or whether it has a communication hook to save. {_OTHER_RELEASE}",
    (),
    ("_module_parameters", "_join_config", "_comm_hooks"),
    refuses=True,
)
DDP_BUCKETS = Feature(
    "DDP's bucket order",
    "DDP on three ranks or more cannot resume exactly, nor can one with a communication hook. "
    "Give it find_unused_parameters=True and no static_graph",
    (
        "torch._C._distributed_c10d:_create_work_from_future",
        *_within(
            "torch.distributed:Reducer.", ("_get_zeros_like_grad_buckets", "_update_process_group", "_reset_state")
        ),
    ),
    ("_has_rebuilt_buckets",),
    refuses=True,
)
DDP_STATIC_GRAPH = Feature(
    "DDP's static graph",
    "DDP cannot resume exactly with static_graph=True. Leave that out",
    ("torch.distributed:Reducer._delay_all_reduce",),
    ("_static_graph_delay_allreduce_enqueued",),
    refuses=True,
)
LOADERS = Feature(
    "a DataLoader outside state.batches",
    "State cannot follow a DataLoader by itself. Iterate over state.batches(loader), or give it to phalanx.untracked",
    (
        *_within("torch.utils.data:DataLoader.", ("_get_iterator", "_index_sampler")),
        *_within("torch.utils.data.dataloader:_BaseDataLoaderIter.", ("_next_index", "_next_data")),
    ),
    (
        *("_dataset", "_dataset_kind", "_index_sampler", "_sampler_iter"),
        *("_num_workers", "_num_yielded", "_auto_collation", "_collate_fn"),
    ),
    loader_iterator,
    refuses=True,
)
OPTIMIZERS = Feature(
    "an optimizer in a State",
    f"State cannot load an optimizer's state without casting it. {_OTHER_RELEASE}",
    (),
    ("_optimizer_load_state_dict_pre_hooks",),
    lambda: torch.optim.Optimizer([torch.zeros(1, device="cpu")], {}),
    refuses=True,
)
ZERO = Feature(
    "ZeroRedundancyOptimizer in a State",
    f"State cannot tell whether it steps within the backward pass. {_OTHER_RELEASE}",
    (),
    ("_overlap_with_ddp",),
    refuses=True,
)
FSDP = Feature(
    "FSDP in a State",
    f"State cannot tell FSDP's gathering of a parameter from the script's replacing it. {_OTHER_RELEASE}",
    (),
    ("_is_fsdp_managed_module",),
    refuses=True,
)
PIPELINES = Feature(
    "torch.distributed.pipelining with a State",
    f"a pipeline cannot resume exactly. {_OTHER_RELEASE}",
    ("torch.distributed.pipelining:PipelineStage._prepare_forward_infra",),
    refuses=True,
)
NCCL_GROUPS = Feature(
    "State on a GPU",
    f"State cannot tell whether a collective before a snapshot was aborted. {_OTHER_RELEASE}",
    ("torch.distributed.distributed_c10d:_world.pg_map", "torch.distributed:ProcessGroup._get_backend"),
    refuses=True,
)
RECOVERY = Feature(
    "recovery in place",
    "no worker outlives its epoch, and a script with a recoverable function recovers through standbys alone",
    (
        *_within("torch.distributed.distributed_c10d:_world.", ("pg_map", "group_count")),
        *_within("torch.distributed:ProcessGroup.", ("_device_types", "_get_backend")),
        *_within("torch:Tensor.", ("_backward_hooks", "_post_accumulate_grad_hooks")),
        *_within("torch.optim.optimizer:_global_optimizer_", ("pre_hooks", "post_hooks")),
        "torch.nn.modules.module:_global_forward_hooks",
    ),
)

_RELEASE = versions.release(torch.__version__)
ALL = [each for each in globals().values() if isinstance(each, Feature) and each.since <= _RELEASE]


def missing() -> list[Missing]:
    """What this torch lacks, for each feature that lacks a name."""
    return [feature.missing for feature in ALL if feature.missing]


def notices() -> list[str]:
    """What the launcher says as it starts. A feature that refuses a script says so itself, when one needs it."""
    lines = [str(feature.missing) for feature in ALL if not feature.refuses and feature.missing]
    if versions.release(torch.__version__) > versions.NEWEST_TESTED:
        newest = versions.dotted(versions.NEWEST_TESTED)
        lines.append(f"torch {torch.__version__} is newer than {newest}, the last tested; try `phalanx drill`")
    return lines
