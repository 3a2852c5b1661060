"""The examples, as they are, end with the same weights whether or not a node is lost."""

import re

import pytest

from tests.harness.machine import ROOT
from tests.hf import gang

EXAMPLES = ROOT / "examples"


def outputs_with_a_node_lost(job, example, *arguments, after, timeout=60):
    """What rank 0 printed when undisturbed, and when the second node was lost after a step."""
    job.configure("example.py", EXAMPLES / example, "--cpu", *arguments, nnodes=2, snapshot_every=after)
    hold = job.points.hold("step", epoch=1, step=after + 1)
    a, b, spare = gang.start(job)
    job.points.wait("step", gang.RANKS, timeout=timeout, **hold.fields)
    job.sealed(after)
    b.kill()
    assert (a.exit_code(timeout), spare.exit_code()) == (0, 0)
    assert job.points.seen("step", epoch=2)[0].step == after + 1
    return [job.points.seen(name, rank=0)[0].output for name in ("undisturbed", "finished")]


def weights(output):
    (digest,) = re.findall(r"^weights: (\w+)$", output, re.MULTILINE)
    return digest


@pytest.mark.slow
def test_the_accelerate_example_resumes_exactly_in_mid_epoch(job):
    # An epoch is five batches, so step 5 leaves the one that accelerate has already fetched.
    undisturbed, resumed = outputs_with_a_node_lost(job, "train_accelerate.py", "--epochs=3", "--points=240", after=5)
    assert weights(resumed) == weights(undisturbed)


@pytest.mark.campaign
@pytest.mark.timeout(1200)
def test_the_trainer_example_fine_tunes_distilgpt2_through_a_failure(job):
    arguments = "--steps=6", "--log-every=1", "--batch=1"
    undisturbed, resumed = outputs_with_a_node_lost(job, "train_trainer.py", *arguments, after=3, timeout=600)
    assert weights(resumed) == weights(undisturbed)
    before, after = (re.findall(r"'loss': '?([0-9.]+)", output) for output in (undisturbed, resumed))
    assert after == before[3:] and float(after[-1]) < float(before[0])
