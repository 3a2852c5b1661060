"""Recovery in place on one GPU: survivors abort their NCCL groups, and keep their process and CUDA context."""

import os
import signal

import pytest

from tests.gpu.device import needs_a_device
from tests.in_place.conftest import base, bits_of  # noqa: F401
from tests.in_place.frameworks import assert_survivors_stay
from tests.in_place.jobs import GRIDS, assert_exact, launch, set_ups, stayed

# ruff: noqa: F811
pytestmark = [pytest.mark.gpu, pytest.mark.campaign]


@pytest.mark.parametrize("kind", [kind for kind in GRIDS if kind != "compiled"])
def test_survivors_stay_through_a_dead_worker_and_then_a_frozen_one(job, bits_of, kind):
    dead = job.points.hold("backward", epoch=1, step=5, rank=1)
    frozen = job.points.hold("step", epoch=2, step=9, rank=3)
    a, b = launch(job, kind, **GRIDS[kind])
    job.kill_worker(dead, sealed=3)
    os.kill(frozen.reached().pid, signal.SIGSTOP)

    assert_exact(job, bits_of(kind, **GRIDS[kind]), a, b)
    assert stayed(job) == {0, 2}


def test_a_worker_with_a_sticky_error_is_replaced(job, bits_of):
    victim, late = (job.points.hold("step", epoch=1, step=6, rank=rank) for rank in (3, 0))
    job.points.hold("leaving", rank=0).release("break the GPU")
    a, b = launch(job)
    late.reached()
    job.kill_worker(victim)
    job.until(lambda view: view.job.over >= 1, "the end of the epoch")
    late.release()

    assert_exact(job, bits_of("ddp"), a, b)
    assert stayed(job) == {1, 2}
    assert "rank 0 came from a standby, since" in a.says("recovered") and "CUDA error" in a.says("recovered")


def test_an_error_that_only_the_watchdog_sees_ends_the_epoch(job, bits_of):
    job.points.hold("grouped", epoch=1, rank=2).release("fail")
    a, b = launch(job, "ddp", "nccl-error", max_restarts=1)

    assert_exact(job, bits_of("ddp"), a, b)
    assert "NCCL has lost another rank or its network" in b.says("recovered")
    assert len({point.pid for point in job.points.seen("entered")}) == 5


@needs_a_device
@pytest.mark.parametrize("framework", ["trainer", "accelerate", "lightning", "dcp"])
def test_survivors_of_a_framework_stay(job, tmp_path, request, framework):
    pytest.importorskip({"trainer": "transformers", "dcp": "torchdata"}.get(framework, framework))
    assert_survivors_stay(
        job, tmp_path, framework, *[request.getfixturevalue("base")] if framework == "trainer" else []
    )


@needs_a_device
@pytest.mark.parametrize("recipe", ["fp16", "inductor", "graphs"])
def test_survivors_stay_with_what_makes_a_gpu_fast(job, tmp_path, recipe):
    assert_survivors_stay(job, tmp_path, "transformer", recipe)
    if recipe == "fp16":  # `torch.compile` counts the GPUs, after which there may be no forks
        assert set(set_ups(job).values()) == {1}
