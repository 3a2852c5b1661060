"""Accelerate's own multi-process tests, as they are."""

import importlib.util
from pathlib import Path

import pytest

from tests.harness.machine import tool

BUNDLED = Path(importlib.util.find_spec("accelerate").origin).parent / "test_utils" / "scripts"


@pytest.mark.slow(but=["test_ops"])
@pytest.mark.parametrize("name", ["test_script", "test_sync", "test_ops"])
def test_a_bundled_test_passes(job, name):
    command = [tool("phalanx-run"), "--nproc-per-node=2", BUNDLED / f"{name}.py"]
    node = job.launch("a", command, ACCELERATE_USE_CPU="true", HF_HUB_OFFLINE="1")
    assert node.exit_code(240) == 0
    assert not node.lines("cold")
