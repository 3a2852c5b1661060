"""Jobs of the scripts that train with a framework."""

import os
import signal

from tests.conftest import checked_job
from tests.gpu.device import DEVICE
from tests.in_place.jobs import assert_exact, pids, set_ups, stayed

RANKS = 3
PATIENCE = 240  # seconds, since these packages are slow to import


def configure(job, framework, *arguments, **flags):
    job.env = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    job.configure(f"in_place_{framework}.py", *arguments, snapshot_every=1, max_restarts=4, lease_ttl=60, **flags)


def undisturbed(folder, framework, *arguments):
    with checked_job(folder / "reference") as job:
        members = "abc" if DEVICE == "cuda" else "a"  # a framework gives each local rank a GPU of its own
        configure(job, framework, *arguments, nnodes=len(members), nproc_per_node=RANKS // len(members))
        assert {node.exit_code(PATIENCE) for node in job.gang(members)} == {0} and len(job.digests()) == RANKS
        return job.digests()


def kill_at(job, hold, rank, sealed=0):
    """Kill a worker once all stand at `hold`."""
    (victim,) = (each for each in job.points.wait(hold.name, RANKS, PATIENCE, **hold.fields) if each.rank == rank)
    if sealed:
        job.sealed(sealed)
    os.kill(victim.pid, signal.SIGKILL)
    hold.release()


def assert_survivors_stay(job, tmp_path, framework, *arguments):
    """Two workers die, one after the other, and then a node."""
    first, second, third = (job.points.hold("step", epoch=n, step=step) for n, step in ((1, 1), (2, 3), (3, 7)))
    configure(job, framework, *arguments, nnodes=RANKS)
    a, b, c, spare = job.gang("abc", "d")
    job.points.wait("set-up", timeout=PATIENCE, node="d")
    spare.says("standbys have run the set-up")
    kill_at(job, first, rank=2)
    kill_at(job, second, rank=1, sealed=2)
    job.points.wait("step", RANKS, PATIENCE, **third.fields)
    job.sealed(6)
    c.kill()
    third.release()

    assert_exact(job, undisturbed(tmp_path, framework, *arguments), a, b, spare)
    assert [job.points.seen("restored", epoch=n, rank=0)[0].step for n in (2, 3, 4)] == [0, 2, 6]
    kept = [{rank for rank, pid in pids(job, n + 1).items() if pid == pids(job, n)[rank]} for n in (1, 2, 3)]
    assert kept == [{0, 1}, {0, 2}, {0, 1}] and stayed(job) == {0}
    assert set_ups(job)["a"] == set_ups(job)["d"] == 1
    assert spare.says("recovered").endswith("; rank 2 came from a standby")
    assert all(each.ranks == each.wanted for each in job.points.seen("ranks"))
    assert "Traceback" not in a.log + b.log + spare.log
