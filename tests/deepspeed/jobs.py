"""Runs a DeepSpeed script on three ranks: under stock torchrun, or through the loss of a node and of workers."""

from types import SimpleNamespace

from tests.conftest import checked_job
from tests.harness.machine import tool
from tests.hf import gang
from tests.hf.gang import RANKS


def states(points, name, **where):
    return {point.rank: point.state for point in points.seen(name, **where)}


def under_torchrun(folder, *arguments, ranks=RANKS):
    with checked_job(folder / "reference") as job:
        flags = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
        assert job.launch("torchrun", [tool("torchrun"), *flags, *arguments]).exit_code(240) == 0
    return job


def with_faults(folder, faults, *arguments):
    """A fault is the step at which the workers stand, and the step that is sealed by then. The first kills a node."""
    with checked_job(folder / "job") as job:
        job.configure(*arguments, nnodes=2, snapshot_every=1, cold_dir=folder / "cold")
        holds = [job.points.hold("step", epoch=n, step=step) for n, (step, _) in enumerate(faults, start=1)]
        a, b, spare = gang.start(job)
        for hold, (_, sealed) in zip(holds, faults, strict=True):
            job.points.wait("step", RANKS, timeout=180, **hold.fields)
            job.sealed(sealed)
            if hold is holds[0]:
                for node in (a, spare):  # or each restart would import it again
                    node.says("deepspeed")
                b.kill()
            else:
                job.kill_worker(hold)
        assert (a.exit_code(180), spare.exit_code()) == (0, 0)
    return SimpleNamespace(points=job.points, digests=job.digests, first=a, cold=folder / "cold")
