"""Jobs of in_place.py, on two nodes of two workers unless a test says otherwise."""

from collections import Counter

STEPS = 14
GRIDS = {"ddp": {}, "compiled": {}, "fsdp": {}, "tp": {"tp": 2}, "pipeline": {"pp": 2}}


def launch(job, kind="ddp", *habits, members="ab", spares="", steps=STEPS, **flags):
    flags = {"nnodes": len(members), "nproc_per_node": 2, "snapshot_every": 1} | flags
    job.configure("in_place.py", steps, kind, *habits, **flags)
    return job.gang(members, spares)


def pids(job, epoch=None):
    """By rank: the workers that restored in an epoch, or those that finished."""
    points = job.points.seen("restored", epoch=epoch) if epoch else job.points.seen("finished")
    return {point.rank: point.pid for point in points}


def stayed(job):
    """The ranks that finished in the process that they began in."""
    return {rank for rank, pid in pids(job).items() if pid == pids(job, 1)[rank]}


def set_ups(job):
    """By node: how often the set-up was run. No process may run it twice."""
    points = job.points.seen("set-up")
    assert len({point.pid for point in points}) == len(points)
    return dict(Counter(point.node for point in points))


def assert_exact(job, bits, *nodes):
    assert [node.exit_code() for node in nodes] == [0] * len(nodes)
    assert job.digests() == bits
