"""Three ranks and a spare, at the least cost: each worker's imports take seconds."""

RANKS = 3


def start(job):
    """A node of two ranks that hosts the store, a node of one, and a spare for that."""
    return [
        job.start(name, f"--nproc-per-node={workers}", f"--node-rank={rank}", f"--rdzv-conf=is_host={rank == 0}")
        for name, workers, rank in (("a", 2, 0), ("b", 1, 1), ("c", 1, 1000))
    ]
