"""One run's nodes, on loopback. The drill serves their store, so that any of them can be lost."""

import contextlib
import os
import re
import secrets
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from itertools import takewhile
from pathlib import Path

from phalanx_launcher.cli.drill.children import Child, entry_point, killing_descendants
from phalanx_launcher.cli.drill.flags import RESERVED, Plan
from phalanx_train.protocol.keys import Keys
from phalanx_train.protocol.view import RecordCache, View
from phalanx_train.store.endpoint import Endpoint, StoreLink
from phalanx_train.store.mirror import Mirror
from phalanx_train.store.secret import VARIABLE, Secret
from phalanx_train.store.types import Change
from phalanx_train.util.aio import Notifier, Tasks

_STORE_TIMEOUT = 60.0
# The first is torchrun's default for several workers on a machine.
_DEFAULTS = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}

VISIBLE = "CUDA_VISIBLE_DEVICES"


class LocalCluster:
    """The agents of one run, each a local process, and the latest `view` of their job."""

    def __init__(self, plan: Plan, folder: Path, notifier: Notifier) -> None:
        self.nodes: dict[str, Child] = {}
        self.view: View | None = None
        self._plan = plan
        self._folder = folder
        self._notifier = notifier
        self._cache = RecordCache(Keys(f"drill-{secrets.token_hex(4)}"))
        secret = Secret(secrets.token_hex(32), from_variable=True)  # its own, so that a drill needs no home
        self._link = StoreLink(Endpoint.parse("127.0.0.1:0"), given=secret)
        reserved = {f"PET_{name.upper().replace('-', '_')}" for name in RESERVED}
        self._env = _DEFAULTS | {name: value for name, value in os.environ.items() if name not in reserved}
        self._env[VARIABLE] = secret.value
        given = [found[1] for flag in plan.run_flags if (found := re.match(r"--events[\w-]*=(.+)", flag))]
        log = given[-1] if given else self._env.setdefault("PET_EVENTS_FILE", str(folder / "events.jsonl"))
        self.event_log = Path(log), self._cache.keys.job_id  # the user's own may have other jobs too

    @contextlib.asynccontextmanager
    async def running(self, tasks: Tasks) -> AsyncIterator[None]:
        """Serve and watch the job's store. On exit, every process of the run is killed."""
        try:
            store = await self._link.open(True, _STORE_TIMEOUT, _STORE_TIMEOUT)
            tasks.spawn(Mirror(store, self._cache.keys.everything, self._on_change).run())
            with killing_descendants():
                yield
        finally:
            await tasks.close()
            await self._link.close()

    def start(self, spares: int, flags: Sequence[str], env: Mapping[str, str]) -> None:
        """Start an agent for each node and each spare, with these further flags and variables."""
        plan = self._plan
        shares = share_gpus(find_gpus(), plan.nodes, plan.workers)
        names = [f"node{place}" for place in range(plan.nodes)] + [f"spare{index}" for index in range(spares)]
        common = [f"--nnodes={plan.nodes}", f"--nproc-per-node={plan.workers}", *self._job_flags()]
        common += ["--rdzv-backend=c10d", "--rdzv-conf=is_host=false", *plan.run_flags, *flags]
        for place, name in enumerate(names):
            command = [*entry_point("phalanx_run"), *common, f"--node-id={name}", f"--node-rank={place}", *plan.command]
            share = shares[place if place < plan.nodes else 0]  # it is always the first place that a spare takes
            self.nodes[name] = Child(
                command, {**self._env, **env, **share}, self._folder / f"{name}.log", self._notifier
            )

    def drain(self, node: str) -> Child:
        """Start `phalanx drain` for this node."""
        command = [*entry_point("phalanx"), "drain", node, *self._job_flags()]
        return Child(command, self._env, self._folder / f"drain-{node}.log", self._notifier)

    def _job_flags(self) -> list[str]:
        return [f"--rdzv-endpoint={self._link.endpoint}", f"--rdzv-id={self._cache.keys.job_id}"]

    def _on_change(self, changes: list[Change]) -> None:
        self._cache.apply(changes, time.monotonic())
        self.view = self._cache.view(time.monotonic())
        self._notifier.notify()


def find_gpus() -> list[str]:
    """The GPUs that this process may use, as entries of CUDA_VISIBLE_DEVICES."""
    if (visible := os.environ.get(VISIBLE)) is not None:
        names = (name.strip() for name in visible.split(","))
        return list(takewhile(lambda name: name and not name.startswith("-"), names))  # as CUDA reads it
    import pynvml

    with contextlib.suppress(pynvml.NVMLError):  # no driver
        pynvml.nvmlInit()
        try:
            return [str(index) for index in range(pynvml.nvmlDeviceGetCount())]
        finally:
            pynvml.nvmlShutdown()
    return []


def share_gpus(gpus: list[str], nodes: int, workers: int) -> list[dict[str, str]]:
    """The variables that give each node GPUs of its own. If there are too few, all are hidden.

    NCCL refuses two ranks on one GPU.
    """
    if len(gpus) < nodes * workers:
        return [{VISIBLE: ""} if gpus else {}] * nodes
    return [{VISIBLE: ",".join(gpus[place * workers : (place + 1) * workers])} for place in range(nodes)]
