"""A job without `--rdzv-id` has torchrun's id, "none", which messages do not use as a name."""

import subprocess

import pytest

from phalanx_train.protocol.keys import title_of
from tests.harness.machine import TIMEOUT, tool


def test_a_job_is_called_by_its_id_only_if_it_was_given_one():
    assert [title_of(job_id) for job_id in ("run7", "none", "nonesuch")] == ["job run7", "the job", "job nonesuch"]


@pytest.mark.slow
def test_no_message_calls_a_job_none(job):
    def operate(*arguments):
        command = [tool("phalanx"), *arguments, f"--rdzv-endpoint={job.endpoint}"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
        return done.stdout + done.stderr

    hold = job.points.hold("formed")
    job.configure("plain.py", rdzv_id="none", events_file="events.jsonl")
    node = job.start("a")
    hold.reached()
    assert node.says("joined").endswith(f"joined the job at {job.endpoint}, which this agent serves")
    unfit = job.start("b", "--replicas=3")
    assert "cannot join the job: --replicas" in unfit.says("error")
    assert "the job has no node x" in operate("drain", "x")
    assert "has no job typo; its jobs are: one without --rdzv-id" in operate("status", "--rdzv-id=typo")
    assert operate("status").startswith("phase")
    hold.release()
    assert node.exit_code() == 0

    report = [tool("phalanx"), "report", job.folder / "events.jsonl", "--output=-"]
    page = subprocess.run(report, capture_output=True, text=True, timeout=TIMEOUT, check=True).stdout
    assert "<h1>Unnamed job</h1>" in page and "<title>Phalanx: Unnamed job</title>" in page
