"""A rank is as far as its GPU has come, however far its host has run ahead. The driver is a fake, in C."""

import ctypes
import os
import subprocess
import textwrap

import pytest
import torch

from phalanx_train.compat import streams
from phalanx_train.ipc import control
from phalanx_train.ipc.control import SLOTS, ControlPage
from phalanx_train.worker.progress.fence import Arrivals, gpu_of
from tests.harness.machine import ROOT, tool


@pytest.fixture
def library(tmp_path):
    path = str(tmp_path / "fake_cuda.so")
    subprocess.run([tool("gcc"), "-shared", "-fPIC", "-o", path, ROOT / "tests/harness/cuda.c"], check=True)
    return path


class Rank:
    def __init__(self, library, monkeypatch):
        self.driver, self.page, self._stream = ctypes.CDLL(library), ControlPage.create(), 0
        self.counters = self.page.counters(1)
        self._arrivals = Arrivals(self.counters)
        monkeypatch.setattr(streams, "_DRIVER", library)
        monkeypatch.setattr(streams, "current_stream", lambda _: self._stream)

    def issue(self, count=1, stream=0, gpu=3):
        self._stream = stream
        for _ in range(count):
            self._arrivals.expect(gpu)
            self.counters.count_collective(True)

    def flag(self, name):
        return ctypes.c_int.in_dll(self.driver, name)


@pytest.fixture
def rank(library, monkeypatch):
    rank = Rank(library, monkeypatch)
    yield rank
    assert rank.flag("depth").value == 0


def test_the_mark_follows_the_stream_through_the_steps_that_the_host_has_left_behind(rank):
    for step in (1, 2):
        rank.issue(2)
        rank.counters.advance(step)
    marks = []
    for _ in range(6):
        marks.append(rank.counters.arrived)
        rank.driver.run(0, 1)
    assert marks == [(0, 0), (0, 1), (0, 2), (1, 1), (1, 2), (1, 2)] and rank.counters.mark == (2, 0)


def test_a_stream_that_is_ahead_does_not_hide_one_that_is_stuck_on_any_gpu(rank):
    rank.issue(2)
    rank.issue(stream=1, gpu=0)
    rank.issue(2)
    rank.driver.run(0, 4)
    assert rank.counters.arrived == (0, 2)
    rank.driver.run(1, 1)
    assert rank.counters.arrived == (0, 5)


def test_slots_are_used_again_but_not_before_the_gpu_has_come_to_them_and_a_new_epoch_has_none(rank):
    rank.issue(SLOTS - 1)
    rank.driver.run(0, SLOTS)
    rank.issue(SLOTS + 9)
    assert rank.counters.arrived == (0, SLOTS - 1)
    rank.page.begin()
    assert not any(rank.counters.slots)


def test_nothing_is_put_into_a_graph_and_the_marks_go_on_after_its_capture(rank):
    rank.flag("capturing").value = True
    rank.issue(2)
    rank.flag("capturing").value = False
    rank.issue(2)
    assert rank.counters.arrived == (0, 2)
    rank.driver.run(0, 1)
    assert rank.counters.arrived == (0, 3)


@pytest.mark.parametrize("driver", ["refusing", "absent", "another"])
def test_without_the_drivers_help_the_hosts_count_stands(rank, monkeypatch, driver):
    rank.flag("refusing").value = True
    if driver != "refusing":
        monkeypatch.setattr(streams, "_DRIVER", "libc.so.6" if driver == "another" else "absent.so")
    rank.issue(3)
    assert rank.counters.arrived == (0, 3)


def test_the_gpu_is_found_in_each_shape_of_arguments(monkeypatch):
    class OnGpu(torch.Tensor):
        is_cuda = True

        def get_device(self):
            return 5

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    tensor, group = torch.ones(1).as_subclass(OnGpu), object()
    shapes = [(tensor, group), ([tensor], group), ([[tensor]], [tensor]), ([], [tensor]), ([[]], [tensor])]
    assert set(map(gpu_of, shapes)) == {5} and gpu_of(([torch.ones(1)], group)) is gpu_of(([], group)) is None


@pytest.mark.campaign
def test_the_rank_whose_gpu_is_stuck_is_named_and_not_the_one_that_waits_to_log_its_loss(job, library):
    (job.folder / "train.py").write_text(
        textwrap.dedent(f"""
        import ctypes, os, threading
        import torch, torch.distributed as dist
        from phalanx_train.compat import streams
        from phalanx_train.worker.progress import fence
        streams._DRIVER, streams.current_stream, fence.gpu_of = {library!r}, lambda _: 0, lambda _: 0
        rank = int(os.environ["RANK"])
        dist.init_process_group("gloo")
        works = [dist.all_reduce(torch.ones(1), async_op=True) for _ in range(4 if rank == 0 else 9)]
        ctypes.CDLL({library!r}).run(0, 3 if rank == 2 else 4)
        threading.Event().wait()
        """)
    )
    job.configure(job.folder / "train.py", nproc_per_node=3, hang_timeout=2)
    node = job.start("a")
    assert node.exit_code() == 1
    assert "rank 2 never arrived where the others wait, 3 collectives after its start" in node.says("the job failed")


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu_the_mark_waits_for_the_stream_and_a_capture_succeeds():
    counters, tensor = ControlPage.create().counters(0), torch.ones(8, device="cuda")
    arrivals = Arrivals(counters)

    def issue():
        arrivals.expect(gpu_of([[tensor]]))
        counters.count_collective(True)

    issue()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        issue()
        tensor.add_(1)
    graph.replay()
    torch.cuda.synchronize()
    torch.cuda._sleep(2_000_000_000)  # cycles: about a second
    issue()
    assert counters.arrived == (0, 2)
    torch.cuda.synchronize()
    assert counters.arrived == (0, 3) and tensor.tolist() == [2] * 8


def test_a_new_epoch_clears_the_slots_in_the_pages_that_a_survivors_gpu_has_mapped():
    """A pipe holds on to a page that is spliced into it, as the driver does to one that is registered."""
    page = ControlPage.create()
    counters, (out, into) = page.counters(0), os.pipe()
    counters.runs_ahead, counters.slots[0], counters.slots[1] = True, 7, 7
    os.splice(page.fd, into, 8, offset_src=control._SLOTS_START)
    page.begin()
    counters.slots[1] = 9
    with open(out, "rb") as reader, open(into, "wb"):
        assert list(memoryview(reader.read(8)).cast("I")) == [0, 9]


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu_a_survivors_mark_moves_in_its_next_epoch():
    page, tensor = ControlPage.create(), torch.ones(8, device="cuda")
    for _ in range(2):
        page.begin()
        arrivals = Arrivals(counters := page.counters(0))
        for _ in range(3):
            arrivals.expect(gpu_of([[tensor]]))
            counters.count_collective(True)
        torch.cuda.synchronize()
        assert counters.arrived == (0, 3)
