"""The package as users get it: installed outside the checkout, and run on the example."""

import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path
from unittest.mock import ANY

import pytest

from tests.harness.machine import ROOT


def run(*command, cwd=None):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def losses(log):
    return [float(loss) for loss in re.findall(r"^step +\d+  loss ([\d.]+)", log, re.MULTILINE)]


@pytest.fixture
def source(tmp_path):
    return shutil.copytree(ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "__pycache__"))


def install(requirement, folder):
    """Into a new environment that borrows our dependencies, but not our editable install."""
    venv.create(folder)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    run(sys.executable, "-m", "pip", "--python", folder / "bin" / "python", "install", "--no-deps", requirement)
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    where = "import phalanx_launcher, phalanx_train; print(phalanx_launcher.__file__, phalanx_train.__file__)"
    assert all(path.startswith(str(folder)) for path in run(folder / "bin" / "python", "-c", where, cwd="/").split())
    return folder / "bin"


@pytest.mark.campaign
def test_from_a_git_url_phalanx_run_trains_the_example(job, source, tmp_path):
    run("git", "init", cwd=source)
    run("git", "add", ".", cwd=source)
    run("git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "Copy", cwd=source)
    commands = install(f"git+{source.as_uri()}", tmp_path / "environment")
    example = shutil.copy(source / "examples" / "train_gpt.py", job.folder)
    shutil.rmtree(source)

    node = job.launch("a", [commands / "phalanx-run", "--nproc-per-node=2", example, "--steps=40"])
    assert node.exit_code() == 0
    assert losses(node.log)[-1] < losses(node.log)[0] / 2


@pytest.mark.slow
def test_from_a_wheel_the_example_survives_the_drill_of_make_run(job, source, tmp_path):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, source)
    commands = install(next(tmp_path.glob("*.whl")), tmp_path / "environment")
    shutil.copytree(source / "examples", job.folder / "examples")
    config = run("make", "--silent", "--dry-run", "--old-file=.venv/installed", f"BIN={commands}", "run", cwd=source)
    shutil.rmtree(source)

    drill = job.launch("drill", [*config.split(), "--steps=32", "--batch=2"])
    assert drill.exit_code(timeout=200) == 0
    assert re.findall(r"^(\S+) +(rank \d|\w+) +(\d+) +[\d.]+ s +\d+ +(\d+)$", drill.log, re.MULTILINE) == [
        ("kill-worker", "rank 3", "8", "3"),
        ("kill-node", "node0", "16", "1"),
        ("drain", ANY, "24", "0"),
    ]
    assert "The script survived: after step 32" in drill.log
    assert not job.processes()
