"""What the benchmarks share."""

import contextlib
import os
import statistics
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from tests.harness.job import SCRIPTS, Job

WORKLOADS = Path(__file__).parent / "scripts"
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(SCRIPTS), os.environ.get("PYTHONPATH")]))  # for `probe`


@contextlib.contextmanager
def fresh_job(endpoint: str | None = None) -> Iterator[Job]:
    with tempfile.TemporaryDirectory() as folder:
        job = Job(Path(folder), endpoint)
        try:
            yield job
        except BaseException:
            for node in job.nodes:
                print(f"---- {node.name} ----\n{node.log[-3000:]}", file=sys.stderr)
            raise
        finally:
            job.close()


def spread(samples: Sequence[float], unit: str) -> str:
    return f"{statistics.median(samples):.3g} {unit} ({min(samples):.3g} to {max(samples):.3g}, n={len(samples)})"


def verdict(claim: str, holds: bool) -> bool:
    print(f"{'ok    ' if holds else 'MISSED'} {claim}")
    return holds
