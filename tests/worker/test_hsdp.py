"""HSDP's replicas are stored once if they are the same, and are each kept if they differ."""

import math
import shutil
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch

from phalanx_launcher.cli.main import run_operator
from phalanx_train.shards.gather import Shard
from tests.conftest import checked_job
from tests.harness.job import SCRIPTS
from tests.harness.machine import tool
from tests.harness.releases import needs_fsdp_on_cpu

pytestmark = [pytest.mark.slow, needs_fsdp_on_cpu]

STEPS = 7


def files_of(cold):
    return sorted(max(cold.glob("step-*")).glob("rank-*"))


def layouts_of(cold):
    def layout(path):
        with open(path, "rb") as file:
            return Shard(file.fileno()).layout

    return list(map(layout, files_of(cold)))


def copies_of(path, layouts):
    stored = sum(math.prod(each.pieces[path].shape) for each in layouts if path in each.pieces)
    return stored / math.prod(layouts[0].tensors[path].shape)


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    """Two replicas of two shards, under torchrun."""
    with checked_job(tmp_path_factory.mktemp("stock") / "job") as job:
        flags = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=4"]
        assert job.launch("torchrun", [tool("torchrun"), *flags, SCRIPTS / "hsdp.py", STEPS, 2]).exit_code() == 0
    (whole,) = {point.whole for point in job.points.seen("finished")}
    return SimpleNamespace(digests=job.digests(), whole=whole, weights=torch.load(job.folder / "weights.pt"))


@pytest.fixture(scope="module")
def struck(tmp_path_factory):
    """The same job, which loses a worker while all its replicas are alike, and a node once some are not."""
    folder = tmp_path_factory.mktemp("struck")
    with checked_job(folder / "job") as job:
        first, second = job.points.hold("step", epoch=1, step=3), job.points.hold("step", epoch=2, step=6)
        job.configure("hsdp.py", STEPS, 2, nnodes=2, nproc_per_node=2, snapshot_every=1, cold_dir=folder / "cold")
        a, b, c = job.gang("ab", spares="c")
        first.reached(4)
        job.kill_worker(first, sealed=2)
        second.reached(4)
        job.sealed(5)
        b.kill()
        assert (a.exit_code(), c.exit_code()) == (0, 0)
    return SimpleNamespace(job=job, cold=folder / "cold")


def test_a_job_loses_a_worker_and_a_node_and_ends_with_the_bits_of_torchrun(stock, struck):
    assert struck.job.digests() == stock.digests
    assert stock.digests[0] == stock.digests[2] and stock.digests[1] != stock.digests[3]


def test_at_the_same_size_a_rank_reads_only_its_own_shard(struck):
    for epoch, step in ((2, 2), (3, 5)):
        restored = struck.job.points.seen("restored", epoch=epoch)
        assert [(point.step, point.opened) for point in restored] == [(step, 1)] * 4


def test_the_shards_are_even_and_together_the_size_of_one_copy(stock, struck):
    one_copy = 3 * sum(each.nbytes for each in stock.weights.values())  # with Adam's two moments
    sizes = [path.stat().st_size for path in files_of(struck.cold)]
    assert sizes == pytest.approx([one_copy / 4] * 4, rel=0.02)


def test_only_the_replicas_that_differ_are_each_kept(struck):
    layouts = layouts_of(struck.cold)
    sharded = [path for path, whole in layouts[0].tensors.items() if whole.shards]
    copies = {path: copies_of(path, layouts) for path in sharded}
    assert copies == dict.fromkeys(sharded, 1) | {"drifting/weight": 1.5}  # one of its two shards differs


def test_an_export_has_the_whole_weights(stock, struck, tmp_path):
    assert run_operator(["export", str(struck.cold), str(tmp_path / "out.safetensors"), "--module", "weights"]) == 0
    exported = safetensors.torch.load_file(tmp_path / "out.safetensors")
    torch.testing.assert_close(exported, stock.weights, rtol=0, atol=0)


@pytest.mark.parametrize(("replicas", "shards"), [(2, 2), (4, 1), (3, 1)])
def test_the_cold_tier_loads_on_any_mesh(stock, struck, job, tmp_path, replicas, shards):
    cold, ranks = shutil.copytree(struck.cold, tmp_path / "cold"), replicas * shards
    job.configure("hsdp.py", STEPS, replicas, nproc_per_node=ranks, cold_dir=cold, cold_resume="latest")
    assert job.start("a").exit_code() == 0
    assert [(point.step, point.whole) for point in job.points.seen("restored")] == [(STEPS, stock.whole)] * ranks
    if shards == 2:
        assert job.digests() == stock.digests


def test_a_late_replica_costs_one_snapshot_and_if_it_is_late_again_each_stores_its_own(job, tmp_path):
    late = [job.points.hold("step", rank=1, step=step) for step in (1, 2)]
    last = job.points.hold("step", epoch=1, step=3)
    job.configure("hsdp.py", 3, 2, 0.2, nproc_per_node=2, snapshot_every=1, cold_dir=tmp_path / "cold", cold_every=0.1)
    node = job.start("a")
    for step, hold in enumerate(late, start=1):
        job.points.wait("written", rank=0, step=step)  # without the other, so by no collective
        hold.release()
    last.reached(2)
    assert [seal.checkpoint.step for seal in job.sealed(2).seals] == [2]
    assert "step 1 is not saved, since a rank that holds replicas" in node.log
    job.until(lambda _: list(tmp_path.glob("cold/step-*/manifest.json")), "a cold checkpoint")
    assert copies_of("weights/2.weight", layouts_of(tmp_path / "cold")) == 2

    job.kill_worker(last)
    assert node.exit_code() == 0
    assert [(point.step, point.opened) for point in job.points.seen("restored", epoch=2)] == [(2, 1)] * 2
    assert len(set(job.digests().values())) == 1
