"""A copy from a GPU is of one moment, or is said not to be."""

import gc
import mmap
import os
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

from phalanx_train.compat import cuda
from phalanx_train.shards.tree import flatten
from phalanx_train.worker.snapshot import checksums
from phalanx_train.worker.snapshot.copier import CopyOutcome, CudaCopier, StableTensors
from tests.gpu.device import DEVICE, needs_cuda
from tests.scripts.gpus import gpu_for

pytestmark = pytest.mark.gpu


class Rank:
    """It has taken two snapshots, of which the second went by the side stream."""

    def __init__(self, **options):
        gc.collect()  # an earlier one's memory must not be unpinned in mid-test, which waits for all streams
        self.gpu = gpu_for(DEVICE)
        self.net = nn.Sequential(nn.Conv2d(3, 9, 3), nn.BatchNorm2d(9), nn.Flatten(), nn.Linear(9, 3000))
        self.net.to(DEVICE, memory_format=torch.channels_last)
        self.inputs = torch.randn(4, 3, 3, 3, device=DEVICE)
        self.optim = torch.optim.Adam(self.net.parameters(), **options)
        self.copier = CudaCopier(self.gpu, [self.optim])
        self.step()
        self.views = {path: self.pinned(each) for path, each in self.tensors().items()}
        for _ in range(2):
            self.begin()
            self.step()
            assert self.end() is CopyOutcome.WHOLE
        assert self.gpu.side.runs == 1

    def pinned(self, tensor):
        memory = memoryview(mmap.mmap(-1, tensor.nbytes))
        view = torch.frombuffer(memory, dtype=tensor.dtype).view(tensor.shape)
        self.copier.prepare(view, memory)
        return view

    def tensors(self):
        return flatten({"net": self.net.state_dict(keep_vars=True), "optim": self.optim.state_dict()})[0]

    def step(self):
        self.optim.zero_grad(set_to_none=False)
        self.net(self.inputs).square().mean().backward()
        self.optim.step()

    @torch.no_grad()
    def begin(self, urgent=False):
        tensors, self._outcomes = self.tensors(), []
        self._true = {path: each.clone() for path, each in tensors.items()}
        copies = {path: (self.views[path], each) for path, each in tensors.items()}
        self.copier.copy(copies, tensors, self._outcomes.append, urgent)

    def end(self):
        self.gpu.release()
        self.copier.join()
        (outcome,) = self._outcomes
        is_true = all(torch.equal(self.views[path], each.cpu()) for path, each in self._true.items())
        assert is_true or outcome is not CopyOutcome.WHOLE, "a torn copy was reported as whole"
        return outcome


def through_data(rank):
    return lambda: rank.net[3].bias.data.add_(1)


def one_element(rank):
    return lambda: rank.net[3].weight.data[1500, 4:5].neg_()


def to_the_optimizers_state(rank):
    return lambda: rank.optim.state[rank.net[0].weight]["exp_avg"].data.mul_(2)


def by_a_fused_optimizer_that_state_lacks(rank):
    return torch.optim.SGD(rank.net[3].parameters(), lr=1, fused=True).step


def that_autograd_counts(rank):
    return lambda: rank.net[3].bias.detach().add_(1)


def by_a_graph(rank):
    write, graph = through_data(rank), torch.cuda.CUDAGraph()
    write()
    with torch.cuda.graph(graph):
        write()
    return graph.replay


WRITES = [through_data, one_element, to_the_optimizers_state, by_a_fused_optimizer_that_state_lacks]


@pytest.mark.parametrize("writer", [*WRITES, that_autograd_counts, pytest.param(by_a_graph, marks=needs_cuda)])
def test_a_write_during_the_copy_is_found_and_tears_no_later_one(writer):
    rank = Rank()
    write = writer(rank)
    write()  # which loads its kernel
    for expected in (CopyOutcome.TORN, CopyOutcome.WHOLE):
        rank.gpu.hold()
        rank.begin()
        write()
        assert rank.end() is expected
        rank.step()
    assert rank.gpu.side.runs == 2


def test_an_urgent_copy_cannot_be_torn():
    rank = Rank()
    rank.gpu.hold()
    rank.begin(urgent=True)
    through_data(rank)()
    assert rank.end() is CopyOutcome.WHOLE


def test_the_next_step_waits_for_a_late_copy():
    rank = Rank()
    rank.gpu.hold(0.2)
    rank.begin()
    rank.step()
    assert rank.end() is CopyOutcome.WHOLE and rank.gpu.side.runs == 2


def test_a_copy_in_many_batches_is_whole(monkeypatch):
    monkeypatch.setattr(checksums, "BATCH_BYTES", 500)
    monkeypatch.setattr(checksums, "_ALONE_BYTES", 200)
    rank = Rank()
    rank.begin()
    assert rank.end() is CopyOutcome.WHOLE and rank.gpu.side.runs == 2


def test_a_step_can_be_captured_after_a_snapshot_and_its_replays_tear_none():
    rank = Rank(capturable=DEVICE == "cuda")
    rank.begin()
    if DEVICE == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            rank.optim.step()
        replay = graph.replay
    else:
        rank.copier.join()
        rank.gpu.capturing = True
        rank.optim.step()
        rank.gpu.capturing, replay = False, through_data(rank)
    assert rank.end() is CopyOutcome.WHOLE
    rank.gpu.hold()
    rank.begin()
    replay()
    assert rank.end() is CopyOutcome.WHOLE


def test_memory_that_cannot_be_pinned_is_filled_all_the_same(monkeypatch, caplog):
    rank, memory = Rank(), memoryview(mmap.mmap(-1, 4096))
    if DEVICE == "cuda":
        rank.copier.prepare(rank, memory)  # CUDA refuses to pin it again
    else:
        monkeypatch.setattr(rank.gpu, "pin", lambda *_: "out of memory (2)")
    monkeypatch.setattr("phalanx_train.worker.snapshot.copier.log.handlers", [caplog.handler])
    monkeypatch.setattr("phalanx_train.worker.snapshot.copier.log.propagate", False)
    for _ in range(2):
        rank.copier.prepare(rank, memory)
    rank.views = {path: torch.zeros_like(view) for path, view in rank.views.items()}
    rank.step()
    rank.begin()
    assert rank.end() is CopyOutcome.WHOLE and rank.gpu.side.runs == 1
    assert caplog.text.count("cannot pin") == 1


def test_a_gpu_that_is_too_full_for_the_checksums_still_has_its_snapshots(monkeypatch):
    def refuse(_):
        raise torch.OutOfMemoryError

    rank = Rank()
    monkeypatch.setattr(checksums, "joined", refuse)
    rank.begin()
    through_data(rank)()
    assert rank.end() is CopyOutcome.WHOLE


@pytest.mark.parametrize("expected", [CopyOutcome.WHOLE, CopyOutcome.TORN])
def test_a_gpu_that_fills_up_during_the_copy_leaves_the_check_to_the_host(monkeypatch, expected):
    def refuse(_):
        raise torch.OutOfMemoryError

    rank = Rank()
    write = through_data(rank)
    write()
    monkeypatch.setattr("phalanx_train.worker.snapshot.copier._Transfer._send_staged", refuse)
    rank.gpu.hold()
    rank.begin()
    if expected is CopyOutcome.TORN:
        write()
    assert rank.end() is expected


def test_a_weight_whose_memory_the_script_frees_is_not_read(monkeypatch):
    rank, freed = Rank(), threading.Event()
    monkeypatch.setattr(rank.gpu, "enter_thread", lambda enter=rank.gpu.enter_thread: (enter(), freed.wait(60)))
    rank.begin()
    rank.net[3].weight.untyped_storage().resize_(0)
    freed.set()
    assert rank.end() is CopyOutcome.TORN


def test_the_cost_includes_the_time_on_the_training_stream(monkeypatch):
    """Frozen weights and an EMA are copied there, while the host goes on."""

    def slow(pairs):
        torch.cuda._sleep(400_000_000) if DEVICE == "cuda" else time.sleep(0.1)  # cycles: over 0.1 s

    rank = Rank()
    monkeypatch.setattr("phalanx_train.worker.snapshot.copier._queue", slow)
    rank.copier.copy({}, {}, lambda _: None, urgent=False)
    rank.copier.join()
    assert rank.copier.cost >= 0.1


def join_nccl_group(monkeypatch):
    monkeypatch.setitem(os.environ, cuda.ERROR_HANDLING, "0")
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    dist.all_reduce(torch.ones(1, device=DEVICE))


def test_a_copy_behind_an_aborted_collective_is_not_whole(monkeypatch):
    rank = Rank()
    if DEVICE == "cuda":
        if torch.__version__ < "2.8":
            pytest.skip("this torch cannot tell that a script has aborted a group")
        join_nccl_group(monkeypatch)
        rank.begin()
        assert rank.end() is CopyOutcome.WHOLE
        torch.cuda._sleep(4_000_000_000)  # cycles, in place of a collective that is stuck
        rank.begin()
        dist.distributed_c10d._abort_process_group(dist.group.WORLD)
    else:
        rank.gpu.aborted = True
        rank.begin()
    assert rank.end() is CopyOutcome.ABORTED


def test_a_group_that_is_destroyed_during_the_copy_does_not_spoil_it(monkeypatch):
    """To torch, a destroyed group is an aborted one."""
    rank, asked = Rank(), threading.Event()
    if DEVICE == "cuda":
        join_nccl_group(monkeypatch)
    was_aborted = rank.gpu.watch_collectives()
    monkeypatch.setattr(rank.gpu, "watch_collectives", lambda: lambda: (was_aborted(), asked.set())[0])
    rank.gpu.hold()
    rank.begin()
    asked.wait(5)
    if DEVICE == "cuda":
        dist.destroy_process_group()
    else:
        rank.gpu.aborted = True
    assert rank.end() is CopyOutcome.WHOLE


def test_only_what_waits_for_the_optimizer_may_be_copied_on_a_side_stream():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).to(DEVICE)
    optim = torch.optim.SGD(model.parameters(), momentum=0.9)
    stable = StableTensors([optim])
    for step in range(3):
        with torch.no_grad():
            if step == 1:
                model[0].weight.clamp_(-1, 1)
        model(torch.randn(3, 2, device=DEVICE)).square().sum().backward()
        stable.before_step()
        optim.step()
        stable.watch({**model.state_dict(), "momentum": optim.state[model[0].bias]["momentum_buffer"]})
    assert stable.paths == {"0.bias", "1.weight", "1.bias", "momentum"}


def test_sparse_lazy_and_inference_tensors_in_an_optimizer_are_no_obstacle():
    table, unused = nn.Embedding(5, 3, sparse=True, device=DEVICE), nn.LazyLinear(2, device=DEVICE)
    with torch.inference_mode():
        frozen = nn.Parameter(torch.ones(2, device=DEVICE), requires_grad=False)
    optim = torch.optim.SGD([table.weight, frozen, *unused.parameters()], momentum=0.9)
    table(torch.tensor([1, 3], device=DEVICE)).sum().backward()
    optim.step()
    stable = StableTensors([optim])
    stable.watch(flatten({"table": table.state_dict(), "frozen": frozen, "optim": optim.state_dict()})[0])
    stable.before_step()
    assert stable.paths == {"table/weight"}
