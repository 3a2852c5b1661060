"""For how long `commit()` blocks training, beside a plain `copy_` of the bytes that the rank writes."""

import statistics
import sys

from benchmarks.common import WORKLOADS, fresh_job, spread, verdict

FIRST_TOUCHES, ROUNDS, TARGET = 3, 25, 1.2


def main() -> int:
    with fresh_job() as job:
        holds = [job.points.hold("idle", step=step) for step in range(FIRST_TOUCHES + ROUNDS + 1)]
        job.configure(WORKLOADS / "blocking.py", nnodes=1, snapshot_every=1)
        job.warm(*job.gang("a", spares="b"))  # the spare holds the replica
        for step, hold in enumerate(holds):
            hold.reached()
            if step:
                job.sealed(step)  # as training between snapshots would allow
            if hold is not holds[-1]:
                hold.release()
        rounds = job.points.seen("timed")
    commit, one, each = (
        [1000 * getattr(r, name) for r in rounds[FIRST_TOUCHES:]] for name in ("commit", "one", "each")
    )
    print(f"commit() {spread(commit, 'ms')}; one copy_ {spread(one, 'ms')}; 500 copy_s {spread(each, 'ms')}")
    print(f"the first use of each buffer: {spread([1000 * r.commit for r in rounds[:FIRST_TOUCHES]], 'ms')}")
    ratio = statistics.median(commit) / min(statistics.median(one), statistics.median(each))
    return 0 if verdict(f"{ratio:.2f}x the faster plain copy; the target is {TARGET}x", ratio <= TARGET) else 1


if __name__ == "__main__":
    sys.exit(main())
