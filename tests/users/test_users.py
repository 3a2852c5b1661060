"""Scripts in the idioms of well-known repositories, each ported as the manual and the refusals say."""

from pathlib import Path

import pytest

from tests.drill.test_drills import drill

SCRIPTS = sorted(each for each in Path(__file__).parent.glob("*.py") if not each.name.startswith(("test_", "_")))


@pytest.mark.campaign
@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_a_ported_script_ends_with_the_state_and_the_files_of_an_undisturbed_run(job, script):
    report = drill(job, "--nnodes=1", "--nproc-per-node=3", "--snapshot-every=3", script)
    assert report["verdict"] == "identical", report
    assert report["files_compared"]
    assert any(each["resumed_from"] for each in report["recoveries"])
