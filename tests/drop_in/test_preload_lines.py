"""Each package that the script imports gets one line on what of it is preloaded, and the line is true."""

import pytest

from tests.drop_in.test_warm_start import write
from tests.harness.job import SCRIPTS

SCRIPT = """
import os, mixed.plain, mixed.ranked, ranked, whole
from probe import point
modules = (mixed, mixed.plain, mixed.ranked, ranked, whole)
point("loaded", preloaded=[module.__name__ for module in modules if module.pid != os.getpid()])
"""


@pytest.mark.slow
def test_a_package_with_one_module_that_cannot_be_preloaded_gets_one_true_line(job):
    installed, plain = job.folder / "site-packages", "import os; pid = os.getpid()\n"
    ranked = plain + "os.getenv('LOCAL_RANK')"
    write(installed, ranked=ranked, whole=plain)
    write(installed / "mixed", __init__=plain, plain=plain, ranked=ranked)
    write(job.folder, train=SCRIPT)
    hold = job.points.hold("loaded", epoch=1)
    job.configure(job.folder / "train.py", max_restarts=1)
    node = job.start("a", PYTHONPATH=f"{installed}:{SCRIPTS}")
    node.says("whole")
    job.kill_worker(hold)

    assert node.exit_code() == 0
    assert job.points.seen("loaded", epoch=2)[0].preloaded == ["mixed", "mixed.plain", "whole"]
    said = [line.partition(": ")[2] for line in node.lines("") if "preloaded" in line or "now with" in line]
    assert said == [
        "warm, now with part of mixed; each restart imports mixed.ranked, which reads LOCAL_RANK as it loads",
        "ranked is not preloaded, so each restart imports it: it reads LOCAL_RANK as it loads",
        "warm, now with whole",
    ]
