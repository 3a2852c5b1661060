"""The launchers, each with its settings."""

import json
import os
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from benchmarks.common import WORKLOADS
from tests.harness.job import Job, Node
from tests.harness.machine import ROOT, free_port, tool

NODES, WORKERS = 2, 2
RANKS = NODES * WORKERS
HOST = "a"  # serves the store, and is never struck: no contender survives that without a replicated one
PEERS = ROOT / ".tools" / "peers" / "bin"
GROUP_TIMEOUT = 5  # seconds, as Phalanx's lease: what tells a peer of a frozen node


@dataclass(frozen=True)
class Contender:
    """A launcher with torchrun's command line."""

    key: str
    name: str
    program: str
    mode: str
    flags: Sequence[str] = ()
    conf: str = ""
    env: dict[str, str | None] = field(default_factory=dict)
    group_timeout: int | None = None
    standing_by: str | None = None  # what a spare says once it is ready; None if no spare can wait
    spare_disturbs: bool = False  # beside one, it never recovers from a worker's death
    script: str = "ddp.py"
    in_place: bool = False  # survivors keep their process, and others wait with the set-up done
    has_reserves: bool = False  # all that it will ever use must be there from the start
    works_ahead: bool = False  # in a job's first seconds, it prepares for a fault

    def prepare(self, job: Job, nodes: int) -> None:
        """Start what the job needs besides its nodes, of which there will be so many at first."""

    def start(self, job: Job, name: str, script: str = "") -> Node:
        flags = [f"--nnodes={NODES}", f"--nproc-per-node={WORKERS}", "--max-restarts=1000", "--local-addr=127.0.0.1"]
        flags += ["--rdzv-backend=c10d", f"--rdzv-endpoint={job.endpoint}", f"--rdzv-id={job.id}"]
        flags += [f"--rdzv-conf=is_host={name == HOST},{self.conf}".rstrip(","), *self.flags]
        arguments = filter(None, [self.mode, self.group_timeout])
        return job.launch(name, [self.program, *flags, WORKLOADS / (script or self.script), *arguments], **self.env)


class Nvrx(Contender):
    def start(self, job: Job, name: str, script: str = "") -> Node:
        """It prefers the nodes with the lowest numbers, so that those that come later stay spares."""
        numbered = replace(self, env=self.env | {"GROUP_RANK": str(len(job.nodes))})
        return Contender.start(numbered, job, name, script)


class Torchft(Contender):
    def prepare(self, job: Job, nodes: int) -> None:
        # A replica that is later than this is left out of the step, and must heal. With long steps, one always is.
        patience = 100 if job.env["TEST_WORKLOAD"] == "mlp" else 500
        flags = [f"--bind={job.endpoint}", f"--join_timeout_ms={patience}", *self.flags]
        job.launch("lighthouse", [self.program, *flags])

    def start(self, job: Job, name: str, script: str = "ddp_torchft.py") -> Node:
        worker = [PEERS / "python", WORKLOADS / script, self.group_timeout]
        command = [PEERS / "python", "-S", WORKLOADS / "respawn.py", WORKERS, *worker]
        return job.launch(name, command, TORCHFT_LIGHTHOUSE=f"http://{job.endpoint}")


class InProcess(Contender):
    """`program` is the folder of the last NVRx that has the wrapper. Nothing restarts a rank."""

    def prepare(self, job: Job, nodes: int) -> None:
        job.env |= {"WORLD_SIZE": str(nodes * WORKERS), "MASTER_ADDR": "127.0.0.1"}
        job.env |= {"MASTER_PORT": str(free_port()), "GROUP_PORT": str(free_port())}
        job.env["PYTHONPATH"] = os.pathsep.join([self.program, os.environ["PYTHONPATH"]])

    def start(self, job: Job, name: str, script: str = "ddp_inprocess.py") -> Node:
        worker = [PEERS / "python", WORKLOADS / script, RANKS, self.group_timeout]
        command = [PEERS / "python", "-S", WORKLOADS / "ranks.py", len(job.nodes) * WORKERS, WORKERS, *worker]
        return job.launch(name, command, **self.env)


PHALANX = Contender("phalanx", "Phalanx", tool("phalanx-run"), "state", standing_by=": warm", works_ahead=True)
RECOVERABLE = replace(
    PHALANX, key="recoverable", name="Phalanx, recoverable", mode="", script="ddp_recoverable.py", in_place=True
)
BARE = Contender("bare", "torchrun, no checkpoints", str(PEERS / "torchrun"), "bare", env={"LOGLEVEL": "INFO"})
DEFAULT = Contender(
    "default",
    "torchrun, defaults",
    BARE.program,
    "disk",
    env=BARE.env,
    standing_by="Rendezvous'ing worker group",
    spare_disturbs=True,
)
TUNED = Contender(
    "tuned",
    "torchrun, tuned",
    BARE.program,
    "disk",
    ["--monitor-interval=0.02", "--shutdown-timeout=1"],
    "keep_alive_interval=1,keep_alive_max_attempt=5,last_call_timeout=1",
    BARE.env | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"},
    GROUP_TIMEOUT,
    DEFAULT.standing_by,
    spare_disturbs=True,
)
TORCHFT = Torchft(
    "torchft",
    "torchft",
    str(PEERS / "torchft_lighthouse"),
    "",
    ["--min_replicas=2", "--quorum_tick_ms=10", "--heartbeat_timeout_ms=500"],
    group_timeout=GROUP_TIMEOUT,
)
NVRX = Nvrx(
    "nvrx",
    "NVRx ft_launcher",
    str(PEERS / "ft_launcher"),
    "disk",
    [
        f"--nnodes={NODES}:16",  # it trains on the least, and keeps the rest as spares
        "--monitor-interval=0.02",
        "--workers-stop-timeout=1",
        "--term-timeout=1",
        "--ft-gpu-memory-reclaim-timeout=0",
        "--ft-max-no-progress-cycles=0",
        "--ft-enable-nic-healthcheck=false",
    ],
    "last_call_timeout=1",
    {"NVRX_DISABLE_RANK_MONITORS": "1", "NVRX_ENABLE_MULTI_LAUNCHERS_PER_NODE": "1"},
    GROUP_TIMEOUT,
    "await_round_started",
)
INPROCESS = InProcess(
    "inprocess",
    "NVRx in-process",
    str(PEERS.parent / "inprocess"),
    "",
    env={"TORCH_CPP_LOG_LEVEL": "ERROR"},  # or each of its polls of the store prints a warning
    group_timeout=GROUP_TIMEOUT,
    in_place=True,
    has_reserves=True,
)
CONTENDERS = (RECOVERABLE, PHALANX, TUNED, TORCHFT, INPROCESS, NVRX, DEFAULT)


def peer_versions() -> dict[str, str]:
    listing = subprocess.run([PEERS / "pip", "list", "--format=json"], capture_output=True, check=True).stdout
    wanted = ("torch", "transformers", "torchft", "nvidia-resiliency-ext")
    versions = {each["name"].replace("_", "-"): each["version"] for each in json.loads(listing)}
    wrappers = [path.stem.rpartition("-")[2] for path in Path(INPROCESS.program).glob("nvidia*.dist-info")]
    return {name: versions.get(name, "not installed") for name in wanted} | {
        INPROCESS.name: ", ".join(wrappers) or "not installed"
    }
