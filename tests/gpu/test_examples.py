"""The examples, as they are, pass the drill on one GPU."""

import json
import subprocess

import pytest

from tests.gpu.device import needs_a_device
from tests.harness.machine import ROOT, tool

pytestmark = [pytest.mark.gpu, pytest.mark.campaign, needs_a_device]

EXAMPLES = {
    "gpt": ("torch", "--steps=60"),
    "accelerate": ("accelerate", "--epochs=2", "--points=1024"),
    "lightning": ("lightning", "--epochs=2"),
    "dcp": ("torchdata",),
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_passes_the_drill(tmp_path, name):
    package, *arguments = EXAMPLES[name]
    pytest.importorskip(package)
    flags = ["--json", "--nnodes=1", "--nproc-per-node=1", "--snapshot-every=5"]
    command = [tool("phalanx"), "drill", *flags, ROOT / "examples" / f"train_{name}.py", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=280)
    assert json.loads(result.stdout)["verdict"] == "identical", result.stdout + result.stderr
