"""Removes each fence from a copy of the source, and checks that its test then fails: `make mutants`."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.harness.machine import ROOT

# The test, the file, the check, and what takes its place.
MUTANTS = [
    ("cannot_join_the_new", "engine/membership.py", "after=self.number", "after=0"),
    ("every_collective and not off", "worker/progress/fence.py", "if page.over >= epoch:", "if False:"),
    ("takes_no_shard", "checkpoint/vault.py", "if token <= self.over:", "if False:"),
    ("stopped_by_the_vault", "checkpoint/vault.py", "if token <= self.over:", "if False:"),
    ("gives_no_shard", "checkpoint/transfer.py", "self._vault.check(request.token)\n        slot =", "slot ="),
    ("takes_no_seal", "protocol/agent.py", "unchanged(keys.job, job.revision)", "absent(Span(key))"),
    (
        "not_quiet_in_time",
        "protocol/survivors.py",
        "(Stage.SET_UP, Stage.QUIET)",
        "(Stage.SET_UP, Stage.QUIET, Stage.INSIDE)",
    ),
    ("with_no_checkpoint_survivors and ddp", "worker/recovery/set_up.py", "self._objects.put_back()", "pass"),
]


def is_caught(test, file, check, replacement):
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder) / "phalanx"
        shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "__pycache__"))
        (copy / ".tools").symlink_to(ROOT / ".tools")
        source = copy / "phalanx_train" / file
        assert source.read_text().count(check) == 1, f"{file} no longer has the check {check!r}"
        source.write_text(source.read_text().replace(check, replacement))
        env = os.environ | {"PYTHONPATH": f"{copy}:{copy / 'launcher'}"}
        command = [sys.executable, "-m", "pytest", "-x", "--tb=no", "-rf", "-m", "not campaign", "-k", test]
        output = subprocess.run(command, cwd=copy, env=env | {"COLUMNS": "250"}, capture_output=True, text=True).stdout
    failures = [line for line in output.splitlines() if line.startswith("FAILED")]
    print(f"without the check in {file}: {failures[0] if failures else 'NO TEST FAILED'}")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(0 if [is_caught(*mutant) for mutant in MUTANTS] == [True] * len(MUTANTS) else 1)
