"""The run in which nothing fails: under torchrun, where State only counts."""

from tests.chaos.arena import RANKS
from tests.harness.job import SCRIPTS
from tests.harness.machine import eventually, tool


def states_of(job):
    """Each rank's digest before each step that it began, in whichever epoch."""
    return {(point.step, point.rank, point.digest) for point in job.points.seen("step")}


class Reference:
    """One serves a whole campaign, and trains only as far as it is asked to."""

    def __init__(self, job):
        self._job, self._hold = job, job.points.hold("step", step=0)
        flags = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={RANKS}"]
        self._torchrun = job.launch("torchrun", [tool("torchrun"), *flags, SCRIPTS / "endless.py", 0])

    def check(self, states):
        last, points = max(states)[0], self._job.points
        if last > self._hold.fields["step"]:
            earlier, self._hold = self._hold, points.hold("step", step=last)
            earlier.release()

        def has_arrived():
            assert self._torchrun.running, self._torchrun.log
            return len(points.seen("step", step=last)) == RANKS

        eventually(has_arrived, f"the reference to reach step {last}", timeout=900, interval=0.2)
        wrong = states - states_of(self._job)
        assert not wrong, f"the first state that differs (step, rank, digest) is {min(wrong)}"
