"""The jobs that the campaign strikes. Seeds take them in turn."""

import shutil
import sys
from dataclasses import dataclass

from tests.harness.job import SCRIPTS
from tests.harness.machine import ROOT


@dataclass(frozen=True)
class Workload:
    script: str  # in tests/scripts
    habits: tuple[str, ...] = ()
    resizes: bool = False  # it has no spares, and shrinks
    oldest: bool = False  # on the oldest torch
    has_framework: bool = False  # which each node that returns must import

    def __str__(self):
        words = [self.script.removesuffix(".py").removeprefix("endless").strip("_") or "ddp", *self.habits]
        return " ".join(words + ["on the oldest torch"] * self.oldest)

    def entry(self, folder):
        """The script to launch. A plain one may not so much as name the decorator, or it would get standbys."""
        if "in-place" not in self.habits:
            return SCRIPTS / self.script
        entry = shutil.copytree(SCRIPTS, folder / "scripts") / "entry.py"
        imports = f"import phalanx_train as phalanx\nfrom {self.script.removesuffix('.py')} import train\n"
        entry.write_text(imports + "phalanx.recoverable(train)()\n")
        return entry

    @property
    def share(self):
        """Of --each. Jobs whose faults take long get fewer."""
        return 0.3 if self.has_framework else 0.5 if self.resizes else 1

    @property
    def names(self):
        return "abcd" if self.resizes else "abcde"

    @property
    def ranks(self):
        return 4 if self.resizes else 3

    @property
    def python(self):
        return str(ROOT / ".tools/torch-oldest/bin/python") if self.oldest else sys.executable


def _framework(name, *habits):
    return Workload(f"endless_{name}.py", habits, has_framework=True)


RESTARTS, IN_PLACE = Workload("endless.py"), Workload("endless.py", ("in-place",))
FALLBACKS = Workload("endless.py", ("in-place", "untidy"))
RESIZES = Workload("endless_batches.py", resizes=True)
RESIZES_IN_PLACE = Workload("endless_batches.py", ("in-place",), resizes=True)

TURNS = [
    *(RESTARTS, IN_PLACE, RESIZES, _framework("trainer", "in-place"), FALLBACKS),
    *(Workload("endless.py", oldest=True), _framework("dcp"), IN_PLACE, RESIZES_IN_PLACE, _framework("lightning")),
    *(RESTARTS, FALLBACKS, _framework("deepspeed"), Workload("endless.py", ("in-place",), oldest=True), RESTARTS),
    *(_framework("dcp", "in-place"), IN_PLACE, _framework("trainer"), RESTARTS, _framework("lightning", "in-place")),
    *(IN_PLACE, RESTARTS, _framework("deepspeed", "in-place"), FALLBACKS),
]


def workload_of(seed):
    return TURNS[seed % len(TURNS)]
