"""The jobs that the campaign has finished, a line each, so that it can stop and go on."""

import hashlib
import json
from collections import Counter

from tests.harness.machine import ROOT


def source_digest():
    files = sorted(path for folder in ("phalanx_train", "launcher") for path in (ROOT / folder).rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:12]


class Ledger:
    def __init__(self, path, source):
        self._path, self._source = path, source
        self._jobs = [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    def add(self, seed, workload, faults):
        """`faults` are by kind, or None if the job failed."""
        self._jobs.append({"seed": seed, "source": self._source, "workload": str(workload), "faults": faults})
        with open(self._path, "a") as file:
            print(json.dumps(self._jobs[-1]), file=file)

    def seeds(self):
        """Those that have yet to pass, so a job that failed or was cut off comes first."""
        passed, seed = {job["seed"] for job in self._passed()}, 0
        while True:
            if seed not in passed:
                yield seed
            seed += 1

    def on_this_source(self):
        return sum(sum(job["faults"].values()) for job in self._passed() if job["source"] == self._source)

    def summary(self):
        kinds, workloads = Counter(), Counter()
        for job in self._passed():
            kinds.update(job["faults"])
            workloads[job["workload"]] += sum(job["faults"].values())
        lines = [f"{count:5} {name}" for counts in (kinds, workloads) for name, count in counts.most_common()]
        lines.append(f"{kinds.total()} faults in {len(self._passed())} jobs that passed")
        lines[-1] += f", {self.on_this_source()} of them on this source"
        if failed := [job["seed"] for job in self._jobs if job["faults"] is None and job["source"] == self._source]:
            lines.append(f"seeds that have failed on this source: {failed}")
        return "\n".join(lines)

    def _passed(self):
        return [job for job in self._jobs if job["faults"] is not None]
