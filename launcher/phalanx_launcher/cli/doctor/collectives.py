"""The checks of the fence and of process groups. They use NCCL, or Gloo where `gpus` is 0."""

import contextlib
import gc
import os
import tempfile
import threading
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.cuda import nccl

from phalanx_launcher.cli.doctor.findings import CheckError, CheckStage, CheckStatus, Finding, Reports, require
from phalanx_train.compat import cuda, groups
from phalanx_train.errors import StaleEpochError
from phalanx_train.ipc.control import ControlPage
from phalanx_train.util.aio import in_thread

_NEVER = timedelta(days=1)  # the doctor's own deadline comes first
_STUCK_AFTER = 1.0  # seconds
_NCCL_FIX = "`phalanx doctor --json` shows NCCL's warnings; check the driver, and the size of /dev/shm"


class _Rank:
    def __init__(self, gpus: int) -> None:
        self.number, self.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self.device = torch.device("cuda", self.number % gpus) if gpus else torch.device("cpu")
        self.backend = "NCCL" if gpus else "Gloo"
        self.shares_a_gpu = 0 < gpus < self.size
        place = "one GPU" if 1 in (gpus, self.size) else f"{self.size} GPUs"
        self.where = f"with NCCL on {place}" if gpus else "with Gloo on the CPU; NCCL was not tried"
        self.store = dist.FileStore(os.path.join(tempfile.gettempdir(), "store"), -1)
        self.store.set_timeout(_NEVER)
        self._groups = 0

    def select_device(self) -> None:
        """Each thread has its own current device."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def form(self) -> None:
        self.select_device()
        self._groups += 1
        store = dist.PrefixStore(f"group-{self._groups}", self.store)
        dist.init_process_group(
            self.backend.lower(), store=store, rank=self.number, world_size=self.size, timeout=_NEVER
        )
        require(self.reduce().eq(sum(range(self.size + 1))).all(), "all_reduce gave a wrong sum")

    def reduce(self) -> torch.Tensor:
        tensor = torch.full((1 << 16,), self.number + 1.0, device=self.device)
        dist.all_reduce(tensor)
        self.synchronize()
        return tensor

    def meet(self, name: str) -> None:
        """A barrier that needs no group."""
        self.store.set(f"{name}-{self.number}", "")
        self.store.wait([f"{name}-{number}" for number in range(self.size)])

    def first_group(self, check: str) -> CheckStage:
        doing = f"forming a group with {self.backend}"
        if self.shares_a_gpu:  # as no job's ranks do
            fix = "run this where two GPUs are visible, or take the GPU out of exclusive mode"
            return CheckStage(check, f"{doing}, of two ranks on one GPU", fix, CheckStatus.WARNING)
        return CheckStage(check, doing, _NCCL_FIX if self.backend == "NCCL" else "see that the interface `lo` is up")


def check_fence(gpus: int) -> Reports:
    """Check that collectives run through the fence, and raise once their RRP epoch has ended."""
    rank, page = _Rank(gpus), ControlPage.create()
    yield rank.first_group("fence")
    rank.form()
    yield CheckStage("fence", "installing the fence", "upgrade Phalanx, or launch with --no-fence", CheckStatus.WARNING)
    from phalanx_train.worker.progress import fence

    fence.arm(page, epoch=1, local_rank=0)
    yield CheckStage("fence", "passing collectives through the fence", "upgrade Phalanx, or launch with --no-fence")
    tensor = torch.ones(4, device=rank.device)
    gathered = torch.zeros_like(tensor)
    collectives: dict[str, Callable[[], object]] = {
        "all_reduce": lambda: dist.all_reduce(tensor),
        "an asynchronous all_reduce": lambda: dist.all_reduce(tensor, async_op=True).wait(),
        "broadcast": lambda: dist.broadcast(tensor, 0),
        "all_gather": lambda: dist.all_gather([gathered], tensor),
        "barrier": dist.barrier,
    }
    for collective in collectives.values():
        collective()
    require(gathered.eq(1).all(), "they gave a wrong result")
    yield CheckStage(
        "fence", "ending the RRP epoch", "upgrade Phalanx, or use a torch that it was tested on", CheckStatus.WARNING
    )
    page.fence(1)
    for name, collective in collectives.items():
        with contextlib.suppress(StaleEpochError):
            collective()
            raise CheckError(f"{name} still ran")
    yield Finding("fence", CheckStatus.OK, f"collectives run until their RRP epoch ends, and no longer, {rank.where}")


def check_rebuild(gpus: int) -> Reports:
    """Check that two ranks can destroy their process group and form another."""
    rank = _Rank(gpus)
    yield rank.first_group("rebuild")
    rank.form()
    fix = "upgrade torch, if your script makes its default group twice; a recovery starts new workers"
    yield CheckStage("rebuild", f"destroying a group of {rank.backend}, and forming another", fix, CheckStatus.WARNING)
    dist.destroy_process_group()
    rank.form()
    rank.meet("done")
    yield Finding("rebuild", CheckStatus.OK, f"two ranks formed a group, destroyed it and formed another, {rank.where}")


def check_abort(gpus: int) -> Reports:
    """Check that rank 0 can abort a collective that rank 1 never enters, and that a new group then forms."""
    fix = "upgrade torch and NCCL, if your script is `recoverable` or aborts its groups; other recoveries need no abort"
    if gpus and (obstacle := groups.abort_obstacle(torch.__version__, nccl.version())):
        yield Finding("abort", CheckStatus.SKIPPED, obstacle, fix)
        return
    os.environ.update(cuda.FOR_ABORTS)  # as a worker has them that may stay
    rank = _Rank(gpus)
    yield rank.first_group("abort")
    rank.form()  # its all_reduce also makes the connections, so that the next is stuck on the GPU and not before
    rank.meet("formed")
    yield CheckStage("abort", "aborting a collective that waits for a rank", fix, CheckStatus.WARNING)
    if rank.number == 0:
        _get_stuck_and_abort(rank)
    rank.meet("aborted")
    if rank.number:
        groups.abort_all()
    yield CheckStage("abort", "forming a group after an abort", fix, CheckStatus.WARNING)
    gc.collect()
    rank.synchronize()  # an error of CUDA's would outlast the abort
    rank.form()
    rank.meet("done")
    yield Finding("abort", CheckStatus.OK, f"a stuck collective was aborted, and another group formed, {rank.where}")


def _get_stuck_and_abort(rank: _Rank) -> None:
    returned = threading.Event()

    def abort_when_stuck() -> None:
        require(not returned.wait(_STUCK_AFTER), "the collective ended without its other rank")
        rank.select_device()
        groups.abort_all()

    aborted = in_thread(abort_when_stuck)
    reduced = in_thread(_reduce_until_aborted, rank)
    reduced.add_done_callback(lambda _: returned.set())
    aborted.result()
    reduced.result()


def _reduce_until_aborted(rank: _Rank) -> None:
    rank.select_device()
    with contextlib.suppress(RuntimeError):  # an aborted collective may raise, or just end
        rank.reduce()
