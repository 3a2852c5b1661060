"""The checks in their order: what each is given, and when it is skipped."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from phalanx_launcher.cli.doctor import children
from phalanx_launcher.cli.doctor.children import Variables
from phalanx_launcher.cli.doctor.findings import CheckStage, CheckStatus, Fact, Finding

_MODULES = {  # by check, in the order in which they run: the module of this folder that has `check_NAME`
    "python": "installation",
    "torch": "installation",
    "secret": "store",
    "store": "store",
    "cold": "checkpoints",
    "memory": "checkpoints",
    "job": "job",
    "nvml": "nvml",
    "cuda": "installation",
    "fence": "collectives",
    "snapshot": "snapshot",
    "rebuild": "collectives",
    "abort": "collectives",
}
NAMES = tuple(_MODULES)
_ON_GPUS = "fence", "snapshot", "rebuild", "abort"
_NEEDS = {"job": ("torch",), "cuda": ("torch", "nvml"), **dict.fromkeys(_ON_GPUS, ("torch", "nvml", "cuda"))}

# The variables of the ranks that try collectives: on loopback, and clear of any job's files and ports.
_LOCAL: Variables = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_FAMILY": "AF_INET",
    "NCCL_NET": "Socket",
    "NCCL_NET_PLUGIN": "none",
    "NCCL_IB_DISABLE": "1",
    "NCCL_OOB_NET_ENABLE": "0",
    "NCCL_RAS_ENABLE": "0",  # it listens on a fixed port
    "NCCL_DEBUG": "WARN",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    **dict.fromkeys(("NCCL_COMM_ID", "NCCL_HOSTID", "TORCH_NCCL_DEBUG_INFO_PIPE_FILE")),
    **dict.fromkeys(("NCCL_DEBUG_FILE", "NCCL_TOPO_DUMP_FILE", "NCCL_GRAPH_DUMP_FILE")),
}

ABORT_VARIABLES: Variables = {"TORCH_NCCL_BLOCKING_WAIT": "0", "NCCL_NVLS_ENABLE": "0"}


@dataclass(frozen=True)
class JobFlags:
    """The flags of the job that is to run, as far as the checks need them."""

    endpoint: str
    job_id: str
    conf: str
    local_addr: str | None
    cold_dir: str | None
    replicas: int
    state_bytes: int | None


class CheckRunner:
    """Runs checks in order, and passes the facts that each one finds to those that follow."""

    def __init__(self, job: JobFlags, timeout: float, use_busy_gpus: bool) -> None:
        self._job = job
        self._timeout = timeout
        self._use_busy_gpus = use_busy_gpus
        self._facts: dict[str, int] = {}

    def findings(self, wanted: Collection[str]) -> Iterator[Finding]:
        """Run the `wanted` checks and those that they need, and yield each finding as it comes."""
        needed = {need for name in wanted for need in _NEEDS.get(name, ())}
        for name in NAMES:
            if name in wanted or name in needed:
                skipped = self._skipped(name)
                yield from [skipped] if skipped else self._run(name, *self._given(name))

    def _skipped(self, name: str) -> Finding | None:
        facts = self._facts
        if name == "cold" and self._job.cold_dir is None:
            return Finding(name, CheckStatus.SKIPPED, "there is no --cold-dir, so no checkpoint would outlast a job")
        if name in _NEEDS and not facts.get("torch"):
            return Finding(name, CheckStatus.SKIPPED, "it needs a torch that works")
        if name in _ON_GPUS and facts.get("gpus") and not self._use_busy_gpus:
            if "busy gpus" not in facts:
                detail = "NVML cannot say whether a GPU is in use, and this would take memory on it"
                return Finding(name, CheckStatus.SKIPPED, detail, "give --use-busy-gpus")
            if facts["busy gpus"]:
                fix = "name idle GPUs in CUDA_VISIBLE_DEVICES, or give --use-busy-gpus"
                return Finding(name, CheckStatus.SKIPPED, "a GPU is in use, and this would take memory on it", fix)
        if name == "abort" and not facts.get("nccl"):
            return Finding(name, CheckStatus.SKIPPED, "it needs a GPU and NCCL")
        return None

    def _given(self, name: str) -> tuple[dict[str, Any], Sequence[Variables]]:
        """The check's arguments, and the variables of each of its processes."""
        job, facts = self._job, self._facts
        for_nccl = facts["gpus"] if facts.get("nccl") else 0
        arguments: dict[str, dict[str, Any]] = {
            "secret": {"on_etcd": "://" in job.endpoint},
            "store": {"address": job.endpoint, "job_id": job.job_id, "conf": job.conf, "local_addr": job.local_addr},
            "cold": {"location": job.cold_dir, "state_bytes": job.state_bytes},
            "memory": {"replicas": job.replicas, "state_bytes": job.state_bytes},
            "cuda": {"in_nvml": facts.get("gpus in NVML", 0)},
            "snapshot": {"gpus": facts.get("gpus", 0)},
            **{each: {"gpus": for_nccl} for each in ("fence", "rebuild", "abort")},
        }
        variables: dict[str, Sequence[Variables]] = {
            "fence": rank_environments(1, for_nccl),
            "rebuild": rank_environments(2, for_nccl),
            "abort": [{**each, **ABORT_VARIABLES} for each in rank_environments(2, for_nccl)],
        }
        return arguments.get(name, {}), variables.get(name, [{}])

    def _run(self, name: str, arguments: dict[str, Any], variables: Sequence[Variables]) -> Iterator[Finding]:
        function = f"{__package__}.{_MODULES[name]}:check_{name}"
        fix = "on a slow file system, raise --timeout; or else install Phalanx again"
        starting = CheckStage(name, "starting the check", fix, CheckStatus.SKIPPED)
        try:
            results = children.run(function, arguments, starting, self._timeout, variables)
        except OSError as error:
            fix = "set TMPDIR to a folder that has room, and check the limits on processes and open files"
            results = [Finding(name, CheckStatus.SKIPPED, f"its process cannot be started: {error}", fix)]
        for result in results:
            if isinstance(result, Fact):
                self._facts[result.name] = result.value
            else:
                yield result


def rank_environments(count: int, gpus: int) -> list[Variables]:
    """The variables of each of `count` ranks.

    NCCL refuses two ranks on one GPU, so ranks that share one are told that they are on different hosts.
    """
    ranks: list[Variables] = [{**_LOCAL, "RANK": str(rank), "WORLD_SIZE": str(count)} for rank in range(count)]
    if 0 < gpus < count:
        return [{**each, "NCCL_HOSTID": f"doctor-{each['RANK']}", "NCCL_MNNVL_ENABLE": "0"} for each in ranks]
    return ranks
