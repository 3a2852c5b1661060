"""Jobs that write to the cold tier, and resume from it. count.py checks that no step is lost or taken twice."""

import shutil
import textwrap
from pathlib import Path

import pytest

from phalanx_train.checkpoint.cold.backend import open_backend
from phalanx_train.checkpoint.cold.store import ColdStore
from tests.harness.job import SCRIPTS
from tests.harness.machine import eventually, tool

FLAGS = {"snapshot_every": 1, "no_warm_start": True}


@pytest.fixture(autouse=True)
def verbose(monkeypatch):
    monkeypatch.setenv("LOGLEVEL", "DEBUG")


def wait_for_cold_step(cold, step):
    def probe():
        checkpoint = ColdStore(open_backend(str(cold))).newest(lambda _: None)
        return checkpoint and checkpoint.manifest.step == step and checkpoint

    return eventually(probe, f"step {step} in the cold tier")


def step_through(holds, nodes):
    """Let each step but the last reach the cold tier before the next is taken, since a busy writer skips one."""
    for step, hold in enumerate(holds):
        hold.reached(len(nodes))
        for node in nodes if step else ():
            node.says(f"has written its shards of step {step}")
        if hold is not holds[-1]:
            hold.release()


def restored(job, epoch=1):
    return {point.step for point in job.points.seen("restored", epoch=epoch)}


def test_when_every_node_dies_a_relaunch_resumes_and_passes_over_a_half_written_checkpoint(make_job, tmp_path):
    cold, first, second = tmp_path / "cold", make_job(), make_job()
    holds = [first.points.hold("step", step=step) for step in range(1, 6)]
    first.configure("count.py", 9, nnodes=2, cold_dir=cold, cold_every=0, **FLAGS)
    nodes = first.gang("ab")
    step_through(holds, nodes)
    assert len(list(cold.glob("step-*"))) == 2
    for node in nodes:
        node.freeze()
    for node in nodes:
        node.kill()
    (max(cold.iterdir()) / "manifest.json").unlink()

    second.configure("count.py", 9, nproc_per_node=2, cold_dir=cold, **FLAGS | {"snapshot_every": 4})
    node = second.start("a")
    assert node.exit_code() == 0 and restored(second) == {3}
    assert node.lines("is half written") and node.lines("step 9 is in the cold tier")


@pytest.mark.slow
def test_an_s3_outage_does_not_stop_training_and_a_relaunch_resumes_from_s3(make_job, s3):
    first, second = make_job(), make_job()
    holds = [first.points.hold("step", step=step) for step in range(1, 5)]
    for job in (first, second):
        job.configure("count.py", 6, cold_dir=s3.url, cold_every=0, **FLAGS)
    node = first.start("a")
    step_through(holds[:2], [node])
    s3.stop()
    holds[1].release()
    assert "training goes on" in node.says("cannot write step 2")
    holds[2].reached()
    s3.start()
    holds[2].release()
    wait_for_cold_step(s3.url, 3)
    node.kill()

    assert second.start("a").exit_code() == 0 and restored(second) == {3}
    wait_for_cold_step(s3.url, 6)


def test_the_survivor_writes_every_shard_when_the_stores_host_is_lost(job, tmp_path):
    hold = job.points.hold("step", step=4)
    job.configure("count.py", 9, nnodes=2, cold_dir=tmp_path / "cold", **FLAGS)
    a, b = job.gang("ab")
    hold.reached(2)
    job.sealed(3)
    a.kill()
    assert b.exit_code() == 75 and b.lines("step 3 is in the cold tier")
    assert len(wait_for_cold_step(tmp_path / "cold", 3).manifest.shards) == 2


@pytest.mark.slow
def test_a_signal_and_used_up_restarts_each_leave_the_newest_seal(make_job, tmp_path):
    for step, ending in ((3, "stopped by SIGTERM"), (5, "is used up")):
        job = make_job()
        hold = job.points.hold("step", step=step + 1)
        job.configure("count.py", 9, cold_dir=tmp_path / "cold", max_restarts=0, shutdown_timeout=2, **FLAGS)
        node = job.start("a")
        hold.reached()
        job.sealed(step)
        node.agent.terminate() if step == 3 else job.kill_worker(hold)
        assert node.exit_code() == 1 and node.lines(ending) and node.lines(f"step {step} is in the cold tier")
    assert restored(job) == {3}


def test_a_job_that_loses_every_copy_in_ram_goes_on_from_the_newest_good_cold_checkpoint(etcd, make_job, tmp_path):
    cold, job = tmp_path / "cold", make_job(etcd.endpoint)
    holds = [job.points.hold("step", epoch=1, step=step) for step in range(1, 5)]
    job.configure("count.py", 6, nnodes=2, replicas=1, cold_dir=cold, cold_every=0, max_restarts=0, **FLAGS)
    a, b, c = job.gang("ab", spares="c")
    step_through(holds, [a, b])
    (shard,) = max(cold.iterdir()).glob("rank-00001-*")
    shard.write_bytes(shard.read_bytes()[:-1] + b"!")
    c.says("standing by")
    b.kill()

    assert (a.exit_code(), c.exit_code()) == (0, 0)
    assert not job.points.seen("restored", epoch=2, rank=1) and restored(job, 3) == {2}  # rank 0's shard was good
    assert f"{shard} is corrupt" in a.says("from step 2 in the cold tier")


@pytest.mark.slow
def test_a_small_dev_shm_and_a_full_disk_do_not_stop_training_but_too_little_memory_is_refused(job):
    script = """
    import torch, phalanx_train as phalanx
    from probe import point
    weights = torch.ones(20 << 20)
    state = phalanx.State(weights=weights)
    state.commit()
    for step in phalanx.untracked((1, 2, 3, 4)):
        point("saved", step=step)
        if step < 4:
            state.commit()
    weights.data = torch.ones(1).expand(1 << 37)
    state.commit()
    """
    (job.folder / "big.py").write_text(textwrap.dedent(script))
    (job.folder / "cold").mkdir()
    holds = [job.points.hold("saved", step=step) for step in (1, 2, 3, 4)]
    mounts = "mount -t tmpfs -o size=64m none /dev/shm && mount -t tmpfs -o size=200m none cold"
    mounts += ' && fallocate -l 190m cold/junk && exec "$@"'
    flags = ["--cold-dir=cold", "--cold-every=0", "--snapshot-every=1", "--no-warm-start", "big.py"]
    command = [tool("unshare"), "--map-root-user", "--mount", "sh", "-c", mounts, "-", tool("phalanx-run"), *flags]
    node = job.launch("a", command, PYTHONPATH=str(SCRIPTS))
    assert "No space left on device" in node.says("cannot write step 1")
    Path(f"/proc/{node.agent.pid}/cwd/cold/junk").unlink()  # which leaves room for two checkpoints
    for step, hold in enumerate(holds, start=2):
        hold.release()
        if hold is not holds[-1]:
            node.says(f"has written its shards of step {step}")
    assert node.exit_code() == 1
    assert "3 checkpoints of 1 shards of 524288 MiB take 1572864 MiB, and there is room for" in node.says("job failed")


@pytest.mark.slow
def test_a_stateful_loader_resumes_at_step_1000_without_reading_what_came_before(make_job, tmp_path):
    script = """
    import sys, torch, phalanx_train as phalanx
    from probe import point
    from torchdata.stateful_dataloader import StatefulDataLoader
    class Stream(torch.utils.data.IterableDataset):
        position = reads = 0
        def __iter__(self):
            while True:
                self.position, self.reads = self.position + 1, self.reads + 1
                yield self.position
        def state_dict(self):
            return {"position": self.position}
        def load_state_dict(self, state):
            self.position = state["position"]
    loader, last = StatefulDataLoader(Stream()), int(sys.argv[1])
    state = phalanx.State(loader=loader)
    for batch in loader:
        state.commit(snapshot=state.step + 1 == last)
        if state.step == last:
            break
    point("finished", digest=[batch.item(), loader.dataset.reads])
    """
    for steps, reads in ((1000, 1000), (1003, 3)):
        job = make_job()
        (job.folder / "stream.py").write_text(textwrap.dedent(script))
        job.configure(
            job.folder / "stream.py", steps, cold_dir=tmp_path / "cold", cold_resume="latest", no_warm_start=True
        )
        assert job.start("a", PYTHONPATH=str(SCRIPTS)).exit_code() == 0
        assert job.digests() == {0: [steps, reads]}


def test_a_job_resumes_from_a_checkpoint_of_version_1(job):
    cold = shutil.copytree(Path(__file__).parent / "version-1", job.folder / "cold")
    job.configure("fixture.py", nproc_per_node=4, cold_dir=cold)
    node = job.start("a")
    assert node.exit_code() == 0 and node.lines("resuming from step 2") and node.lines("step 3 is in the cold tier")
