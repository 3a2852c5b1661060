"""What a deleted pod costs under a real kubelet: with a spare, and when all the job's pods are made again.

`make bench-pods` runs it. A cost is the longest pause between two steps, from the deletion until the job trains again.
"""

import asyncio
import contextlib
import itertools
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.common import WORKLOADS, spread, verdict
from phalanx_train.store.endpoint import Endpoint
from tests.harness.job import read_view
from tests.harness.machine import eventually
from tests.pods.cluster import RealCluster, control_plane

NODES, TRIALS, TARGET, WAIT = 3, 3, 2.0, 300


def is_ready(job_id: str) -> bool:
    view = asyncio.run(read_view(Endpoint.parse("etcd://127.0.0.1:2379"), job_id))
    return bool(view.seals) and [agent.warm for agent in view.live.values()] == [True] * (NODES + 1)


def pause_after(cluster: RealCluster, began: float, launches: int) -> float:
    restored = cluster.points.wait("restored", NODES * launches, WAIT)[-1].time

    def steps() -> list[float]:
        times = [point.time for point in cluster.points.seen("step", rank=0)]
        return times if times[-1] > restored else []

    return max(b - a for a, b in itertools.pairwise(eventually(steps, "a step", WAIT, 0.5)) if b > began)


def measure(cluster: RealCluster) -> tuple[list[float], list[float]]:
    shutil.copytree(WORKLOADS, cluster.shared, dirs_exist_ok=True, copy_function=shutil.copy)
    cluster.shared.chmod(0o777)
    jobset = cluster.submit(cluster.render(f"--nodes={NODES}", "--spares=1", "--", "/shared/ddp.py", "state"))
    uid, launches = jobset["metadata"]["uid"], itertools.count(1)
    cluster.points.wait("restored", NODES * next(launches), WAIT)
    with_spare, all_pods = [], []
    for attempt in range(TRIALS):
        job_id = f"{uid}-{attempt}" if attempt else uid
        eventually(lambda job_id=job_id: is_ready(job_id), "a warm spare", WAIT, 0.5)
        began = time.monotonic()
        cluster.delete_pod(cluster.points.seen("restored", rank=attempt % NODES)[-1].node)
        with_spare.append(pause_after(cluster, began, next(launches)))

        eventually(lambda job_id=job_id: is_ready(job_id), "the replacement", WAIT, 0.5)
        began = time.monotonic()
        cluster.restart(jobset, attempt + 1)
        all_pods.append(pause_after(cluster, began, next(launches)))
    return with_spare, all_pods


def main() -> int:
    with contextlib.ExitStack() as stack:
        kube, folder = stack.enter_context(control_plane()), stack.enter_context(tempfile.TemporaryDirectory())
        with_spare, all_pods = measure(stack.enter_context(contextlib.closing(RealCluster(kube, Path(folder, "a")))))
    cost = statistics.median(with_spare)
    print(f"a deleted pod, with a spare: {spread(with_spare, 's')}\na restart of all pods: {spread(all_pods, 's')}")
    print(f"the restart takes {statistics.median(all_pods) / cost:.1f} times as long")
    return 0 if verdict(f"a deleted pod costs {cost:.2f} s; the target is {TARGET:g} s", cost < TARGET) else 1


if __name__ == "__main__":
    sys.exit(main())
