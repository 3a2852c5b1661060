"""The gang controller's API calls and memory, as it admits a gang among 1,000 Nodes.

The control plane and the scheduler are real. Each size has a controller of its own, whose requests pass a relay that
counts them: from its start, with its lists, until every pod is bound and the claim says so.
"""

import contextlib
import hashlib
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.common import verdict
from tests.harness.etcd import Etcd
from tests.harness.kube import Kube
from tests.harness.machine import eventually
from tests.k8s.gang.ground import BLOCK, RACK, Site, install

NODES, SIZES, SPARES = 1000, (64, 256), 2
PER_RACK, PER_BLOCK = 16, 320
MAX_MB, MAX_CALLS_PER_POD = 300, 2.0


def add_node(site: Site, index: int) -> None:
    """With the labels of feature discovery, a full list of images, and a small pod."""
    labels = {f"feature.node.kubernetes.io/cpu-cpuid.FEATURE{each}": "true" for each in range(80)}
    labels |= {BLOCK: f"block{index // PER_BLOCK}", RACK: f"rack{index // PER_RACK}", "nvidia.com/gpu.count": "8"}
    labels["kubernetes.io/hostname"] = site.node(f"n{index}")
    digests = (hashlib.sha256(bytes([each])).hexdigest() for each in range(50))
    images = [
        {"names": [f"registry.example/team/image@sha256:{digest}", f"registry.example/team/image:{digest[:12]}"]}
        for digest in digests
    ]
    annotations = {"nfd.node.kubernetes.io/feature-labels": ",".join(key.rpartition("/")[2] for key in labels)}
    site.add_node(f"n{index}", labels, status={"images": images}, annotations=annotations)
    site.add_pod(f"monitor-{index}", asks={"cpu": "100m", "memory": "128Mi"}, nodeName=site.node(f"n{index}"))


def admit(site: Site, pods: int, policy: str) -> tuple[int, float]:
    name, relay = f"gang{pods}", site.relay()
    site.add_gang(name, pods - SPARES, spares=SPARES, workers=8, tp=8, policy=policy)
    controller = site.controller(relay)
    eventually(lambda: site.status(name).get("phase") == "Placed", "the gang to be bound", timeout=600)
    status = Path(f"/proc/{controller.process.pid}/status").read_text()
    megabytes = int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
    controller.kill()
    assert len(set(site.bound(name, pods))) == pods
    kinds = Counter(
        "pins" if call.is_pin else "reads" if call.method == "GET" else "statuses and Events" for call in relay.calls
    )
    detail = ", ".join(f"{count} {kind}" for kind, count in sorted(kinds.items()))
    print(
        f"{pods} pods, in {site.status(name)['span']}: {len(relay.calls)} calls ({detail}); peak RSS {megabytes:.0f} MB"
    )
    site.delete_claim(name)
    for index in range(pods):
        site.delete_pod(f"{name}-{index}")
    site.wipe_store()
    return len(relay.calls), megabytes


def main() -> int:
    with tempfile.TemporaryDirectory() as temporary:
        for folder in (folders := [Path(temporary, name) for name in ("kube", "etcd")]):
            folder.mkdir()
        with (
            Kube(folders[0]) as kube,
            Etcd(folders[1], 1) as etcd,
            contextlib.closing(Site(kube, install(kube), etcd.endpoint, Path(temporary))) as site,
        ):
            with ThreadPoolExecutor(4) as pool:
                list(pool.map(lambda index: add_node(site, index), range(NODES)))
            size = len(kube.kubectl("get", f"--raw=/api/v1/nodes/{site.node('n0')}"))
            print(f"{NODES:,} Nodes of {size / 1000:.0f} KB, each with one other pod")
            policy = site.add_policy()
            (few, _), (many, megabytes) = (admit(site, pods, policy) for pods in SIZES)
    slope = (many - few) / (SIZES[1] - SIZES[0])
    results = [
        verdict(
            f"each further pod costs {slope:.2f} calls; the target is {MAX_CALLS_PER_POD}", slope <= MAX_CALLS_PER_POD
        ),
        verdict(f"the peak RSS is {megabytes:.0f} MB; the target is {MAX_MB}", megabytes < MAX_MB),
    ]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
