"""`phalanx.device_mesh`: the job's process groups, made in one order on every rank."""

import functools
import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from phalanx_train.errors import UsageError
from phalanx_train.ipc.link import PP_VARIABLE, TP_VARIABLE
from phalanx_train.planner import Layout
from phalanx_train.util.parsing import whole_number
from phalanx_train.worker import resets

DIMENSIONS = ("pp", "dp", "tp")


def device_mesh() -> DeviceMesh:
    """The mesh of all ranks, with dimensions `("pp", "dp", "tp")` as `--pp` and `--tp` set them.

    Every rank calls it. It makes the default process group if the script has not: NCCL on the local rank's
    GPU, and Gloo where there is none. Under `torchrun`, `PHALANX_TP` and `PHALANX_PP` stand in for the flags.
    """
    if not dist.is_initialized():
        on_gpus = torch.cuda.is_available()
        if on_gpus:
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
        alone = {} if "RANK" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
        dist.init_process_group("nccl" if on_gpus else "gloo", **alone)  # type: ignore[arg-type]
    return _mesh(dist.group.WORLD)


@functools.lru_cache(1)
def _mesh(_world: dist.ProcessGroup) -> DeviceMesh:
    layout, ranks = Layout(tp=_degree(TP_VARIABLE), pp=_degree(PP_VARIABLE)), dist.get_world_size()
    if ranks % (layout.tp * layout.pp):
        raise UsageError(f"{ranks} ranks are not a whole multiple of TP {layout.tp} x PP {layout.pp}")
    device = "cuda" if "nccl" in dist.get_backend_config() else "cpu"
    if device == "cuda" and not torch.cuda.is_initialized():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    ours = {
        name: dist.new_subgroups_by_enumeration(groups, group_desc=name)[0] for name, groups in layout.groups(ranks)
    }
    grid = torch.arange(ranks, device="cpu").view(layout.pp, -1, layout.tp)
    return DeviceMesh.from_group([ours[name] for name in DIMENSIONS], device, grid, mesh_dim_names=DIMENSIONS)


resets.register(_mesh.cache_clear)


def _degree(variable: str) -> int:
    text = os.environ.get(variable, "1")
    if not (degree := whole_number(text)):
        raise UsageError(f"{variable} must be a whole number of 1 or more, not {text!r}")
    return degree
