"""Which ranks straggle, from their time outside collectives."""

import contextlib
import itertools

import pytest
import torch
import torch.distributed as dist

from phalanx_launcher.agent.stragglers import stragglers
from phalanx_train.ipc.control import ControlPage
from phalanx_train.worker.progress import stopwatch


@pytest.mark.parametrize(
    ("outside", "stages", "expected"),
    [
        ([1.0, 1.1, 1.5, 0.9], 1, {2: 1.0}),
        ([1.0, 2.0], 1, {1: 1.0}),
        ([0.001, 0.001, 0.015], 1, {}),  # too little to matter
        ([1.0, 1.0, 3.0, 3.0], 2, {}),  # a heavier stage
        ([1.0, 1.0, 3.0, 5.0], 2, {3: 3.0}),
    ],
)
def test_a_rank_is_compared_with_its_own_pipeline_stage(outside, stages, expected):
    assert stragglers(dict(enumerate(outside)), len(outside), stages) == expected
    assert stragglers(dict(enumerate(outside[:-1])), len(outside), 1) == {}, "not before every rank has reported"


def test_collectives_that_overlap_count_once_and_one_long_step_does_not_count(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(
        stopwatch, "time", type("time", (), dict.fromkeys(["monotonic", "perf_counter"], lambda: clock[0]))
    )
    counters = ControlPage.create().counters(0)
    watch = stopwatch.Stopwatch(counters, torch.device("cpu"))

    def later(seconds, action):
        clock[0] += seconds
        return action()

    for step in range(10):
        watch.begin_step()
        if watch.running:
            first = later(100 if step == 5 else 1, watch.begin_collective)
            second = later(2, watch.begin_collective)
            later(2, lambda: watch.follow(first, None))  # noqa: B023
            later(2, lambda: watch.follow(second, None))  # noqa: B023
            later(0.5, watch.end_step)
    assert counters.outside == pytest.approx(1.5)


def test_the_collectives_after_the_last_step_are_not_kept():
    watch = stopwatch.Stopwatch(ControlPage.create().counters(0), torch.device("cpu"))
    while not watch.running:
        watch.begin_step()
    assert [watch.begin_collective() for _ in range(20_000)][-1] is None and not watch.running


class Cuda:
    """As much of `torch.cuda` as the stopwatch uses, in a script that has left GPU 0 the current one."""

    def __init__(self, monkeypatch):
        self.current, self.used, self.capturing, self.broken = 0, set(), set(), False
        cuda, clock = self, itertools.count()

        class Event:
            def __init__(self, enable_timing):
                assert enable_timing

            def record(self, stream=None):
                self.gpu, self.at = cuda.current if stream is None else stream, next(clock)
                assert self.gpu not in cuda.capturing
                cuda.used.add(self.gpu)

            def query(self):
                assert not cuda.capturing
                return True

            def elapsed_time(self, later):
                if cuda.broken or later.gpu != self.gpu:
                    raise RuntimeError("CUDA error: invalid resource handle")
                return later.at - self.at

        monkeypatch.setattr(stopwatch, "_INTERVAL", 0)
        monkeypatch.setattr(torch.cuda, "Event", Event)
        monkeypatch.setattr(torch.cuda, "device", self.device)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda device: device.index)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: self.current in self.capturing)

    @contextlib.contextmanager
    def device(self, device):
        before, self.current = self.current, device.index
        yield
        self.current = before

    def train(self, watch, steps):
        for _ in range(steps):
            watch.end_step()
            watch.begin_step()
            with self.device(torch.device("cuda", 3)):  # as in backward
                if span := watch.begin_collective():
                    watch.follow(span, None)


def test_only_the_ranks_own_gpu_is_used_and_not_while_it_captures_and_an_error_ends_only_the_measuring(monkeypatch):
    cuda, counters = Cuda(monkeypatch), ControlPage.create().counters(0)
    watch = stopwatch.Stopwatch(counters, torch.device("cuda", 3))
    cuda.train(watch, 5)
    cuda.capturing = {3}
    cuda.train(watch, 2)
    cuda.capturing = set()
    cuda.train(watch, 8)
    assert cuda.used == {3} and counters.outside == pytest.approx(0.002)
    cuda.broken = True
    cuda.train(watch, 2)
    assert not watch.running and not counters.outside


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu_the_time_is_the_streams_and_not_the_hosts(monkeypatch):
    monkeypatch.setattr(stopwatch, "_INTERVAL", 0)
    counters, tensor = ControlPage.create().counters(0), torch.ones(8, device="cuda")
    watch = stopwatch.Stopwatch(counters, tensor.device)
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        for _ in range(12):
            watch.begin_step()
            torch.cuda._sleep(100_000_000)  # cycles: 30 ms or more, which the host does not wait for
            if watch.running:
                watch.follow(watch.begin_collective(), dist.all_reduce(tensor, async_op=True).boxed())
            watch.end_step()
            torch.cuda.synchronize()
    finally:
        dist.destroy_process_group()
    assert counters.outside > 0.02
