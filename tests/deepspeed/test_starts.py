"""The example under the drill, and what an installed DeepSpeed does to the start of other scripts."""

import json
import os
import subprocess

import pytest

from tests.harness.machine import ROOT, tool

pytestmark = pytest.mark.slow


@pytest.mark.timeout(600)
def test_the_example_survives_the_drill_and_compiles_nothing(tmp_path):
    example, built = ROOT / "examples" / "train_deepspeed.py", tmp_path / "extensions"
    command = [tool("phalanx"), "drill", "--json", example, "--stage=3", "--epochs=3", "--points=384"]
    env = os.environ | {"TORCH_EXTENSIONS_DIR": str(built)}
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, cwd=tmp_path, env=env, timeout=500).stdout)
    assert report["verdict"] == "identical", report
    # The usual three faults, and a kill each at a pass's end and in an accumulation.
    assert [bool(each["resumed_from"]) for each in report["recoveries"]] == [True] * 5
    assert not built.exists()


def test_phalanx_does_not_import_deepspeed_and_a_restart_does_not_wait_for_accelerate_to(job):
    job.configure("zero_bystander.py", max_restarts=1)
    hold = job.points.hold("unwrapped", epoch=1)
    node = job.start("a")
    assert hold.reached().has_deepspeed and not job.points.seen("made")[0].has_deepspeed
    line = node.says("deepspeed")
    assert "warm, now with " in line and "accelerate" in line and "part of" not in line, line
    job.kill_worker(hold)
    assert node.exit_code() == 0
    assert len(job.points.seen("unwrapped")) == 2 and not node.lines("cold") and not node.lines("not preloaded")
