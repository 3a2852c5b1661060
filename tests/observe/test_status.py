"""`phalanx status`."""

import json
import subprocess

from tests.harness.machine import PATIENCE, tool


def test_status_shows_the_job_and_keeps_names_as_text(job):
    hold = job.points.hold("step", step=3)
    job.configure("count.py", 3, nproc_per_node=2, snapshot_every=1, no_warm_start=True)
    job.start("[bold]a")
    hold.reached(2)
    job.start("b")
    job.until(lambda view: len(view.live) == 2 and view.seals[0].checkpoint.step == 2, "a spare and a seal")

    def status(*flags):
        command = [tool("phalanx"), "status", "--rdzv-endpoint", job.endpoint, "--rdzv-id", job.id, *flags]
        return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)

    summary = json.loads(status("--json").stdout)
    assert (summary["phase"], summary["epoch"], summary["sealed"]) == ("Run", 1, {"epoch": 1, "step": 2})
    assert [(node["role"], node["ranks"]) for node in summary["nodes"]] == [("member", [0, 1]), ("spare", [])]
    assert f"{job.named('[bold]a')}  member  0-1" in status().stdout
    unknown = status("--rdzv-id", "typo")
    assert unknown.returncode == 1
    assert unknown.stderr == f"phalanx: error: {job.endpoint} has no job typo; its jobs are: {job.id}\n"
