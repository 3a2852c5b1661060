"""The runs in which nothing fails: under torchrun, where Phalanx saves nothing."""

import dataclasses
import tempfile
from pathlib import Path

from tests.conftest import checked_job
from tests.harness.job import SCRIPTS
from tests.harness.machine import eventually


def states_of(job):
    """Each rank's digest after each step that it reported, in whichever epoch."""
    return {(point.step, point.rank, point.digest) for point in job.points.seen("step")}


class Reference:
    """One serves a whole campaign. It runs a script again only to get further."""

    def __init__(self, folder):
        self._folder, self._states = folder, {}

    def check(self, workload, states):
        plain, last = dataclasses.replace(workload, habits=()), max(states)[0]
        if max(self._states.get(plain, [(-1,)]))[0] < last:
            self._states[plain] = self._train(plain, last + last // 4)
        wrong = states - self._states[plain]
        assert not wrong, f"the first state that differs (step, rank, digest) is {min(wrong)}"

    def _train(self, workload, last):
        torchrun = [workload.python, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        with checked_job(Path(tempfile.mkdtemp(prefix="reference-", dir=self._folder), "job")) as job:
            job.points.hold("step", step=last)
            node = job.launch(
                "torchrun", [*torchrun, f"--nproc-per-node={workload.ranks}", SCRIPTS / workload.script, 0]
            )

            def has_arrived():
                assert node.running, node.log
                return len(job.points.seen("step", step=last)) == workload.ranks

            eventually(has_arrived, f"the reference to reach step {last}", timeout=900, interval=1)
            return states_of(job)
