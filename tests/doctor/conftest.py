import json
import os
import secrets
import subprocess
from typing import NamedTuple

import pytest

from tests.harness.machine import TIMEOUT, eventually, marked, tool
from tests.harness.s3 import inherited_settings


class Result(NamedTuple):
    code: int
    printed: str  # both streams
    checks: list[dict]

    def __getitem__(self, name):
        """The check's last line."""
        return [check for check in self.checks if check["check"] == name][-1]

    def says(self, name, status, *words):
        check = self[name]
        assert check["status"] == status, check
        assert all(word in check["detail"] for word in words), check
        assert check["fix"] or status in ("ok", "skipped"), check
        assert self.code == any(check["status"] == "failed" for check in self.checks)
        return True


class Doctor:
    """Runs the real command, with a home of its own. It must leave no process and no temporary file."""

    def __init__(self, folder):
        self.home, self.scratch, self.modules = (folder / name for name in ("home", "scratch", "modules"))
        for each in (self.home, self.scratch, self.modules):
            each.mkdir()
        self.marker = secrets.token_hex(8)

    def plant(self, name, source):
        """A module that comes before the installed ones, such as a broken `torch` or a `sitecustomize`."""
        (self.modules / f"{name}.py").write_text(source)

    def start(self, *flags, **env):
        path = os.pathsep.join(filter(None, [str(self.modules), os.environ.get("PYTHONPATH")]))
        own = {"HOME": self.home, "TMPDIR": self.scratch, "PYTHONPATH": path, "TEST_DOCTOR": self.marker}
        env = os.environ | dict.fromkeys(inherited_settings()) | {"CUDA_VISIBLE_DEVICES": ""} | own | env
        return subprocess.Popen(
            [tool("phalanx"), "doctor", *map(str, flags)],
            env={name: str(value) for name, value in env.items() if value is not None},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def finish(self, process):
        try:
            out, err = process.communicate(timeout=4 * TIMEOUT)
        finally:
            process.kill()
        assert "Traceback" not in err, err
        eventually(lambda: not marked("TEST_DOCTOR", self.marker), "the doctor's processes to end")
        assert not list(self.scratch.iterdir())
        return Result(process.returncode, out + err, json.loads(out)["checks"] if out.startswith("{") else [])

    def plain(self, *flags, **env):
        return self.finish(self.start(*flags, **env))

    def __call__(self, only, *flags, **env):
        return self.plain("--json", f"--only={only}", *flags, **env)


@pytest.fixture
def doctor(tmp_path):
    return Doctor(tmp_path)
