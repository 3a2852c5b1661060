"""Runs TLC on the modules in specs/."""

import os
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tests.harness.machine import ROOT, tool

SPECS = ROOT / "specs"
CORES = len(os.sched_getaffinity(0))
_BRIEF, _LONG = ["-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1"], ["-XX:+UseParallelGC"]


@dataclass(frozen=True)
class Result:
    broken: str | None  # the property that TLC found not to hold
    states: int
    output: str


def jar():
    path = Path(os.environ.get("TLA2TOOLS_JAR") or ROOT / ".tools" / "tla2tools.jar")
    assert path.is_file(), f"there is no TLC at {path}; `make test` fetches it"
    return path


def check(module, constants, invariants=(), actions=(), liveness=None, spec="Spec", edit=None, timeout=240, workers=1):
    """Check a module, given a TLA+ expression for each constant. `edit` is a module, a text in it, and another."""
    modules = {path.stem: path.read_text() for path in SPECS.glob("*.tla")}
    if edit:
        name, old, new = edit
        assert modules[name].count(old) == 1, f"{name}.tla has {old!r} {modules[name].count(old)} times"
        modules[name] = modules[name].replace(old, new)
    definitions = "".join(f"The{name} == {value}\n" for name, value in constants.items())
    modules["Model"] = f"---- MODULE Model ----\nEXTENDS {module}, TLC\n{definitions}====\n"
    config = [f"SPECIFICATION {spec}", *(f"CONSTANT {name} <- The{name}" for name in constants)]
    config += [f"INVARIANT {name}" for name in invariants]
    config += [f"PROPERTY {name}" for name in (*actions, liveness) if name]
    with tempfile.TemporaryDirectory(prefix="phalanx-tlc-") as folder:
        for name, text in modules.items():
            Path(folder, f"{name}.tla").write_text(text)
        Path(folder, "Model.cfg").write_text("\n".join(config))
        java = [
            tool("java"),
            *(_BRIEF if workers == 1 else _LONG),
            "-Xss16m",
            f"-Djava.io.tmpdir={folder}",
            "-cp",
            jar(),
        ]
        command = [*java, "tlc2.TLC", "-deadlock", "-workers", str(workers), "Model"]
        output = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=timeout).stdout
    counts = re.findall(r"([\d,]+) distinct states found", output)
    return Result(_broken(output, liveness), int(counts[-1].replace(",", "")) if counts else 0, output)


def _broken(output, liveness):
    if found := re.search(r"^Error: (?:Invariant|Action property) (\w+) is violated", output, re.MULTILINE):
        return found[1]
    if "Error: Temporal properties were violated" in output:
        return liveness  # TLC does not name it, which is why a check takes only one
    assert "Model checking completed. No error has been found." in output, output[-6000:]
    return None
