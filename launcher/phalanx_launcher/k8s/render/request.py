"""Turns the flags of `render` into a `RenderRequest`, and refuses whatever would fail in the cluster."""

import contextlib
import math
import os
from argparse import Namespace
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath

from lightkube.utils.quantity import parse_quantity

from phalanx_launcher.config import pod_identity
from phalanx_launcher.config.flags import parse_flags
from phalanx_launcher.config.options import MAX_NODES
from phalanx_launcher.util.text import SURROGATE
from phalanx_train.engine.settings import parse_conf, split_conf
from phalanx_train.errors import UsageError
from phalanx_train.planner import Layout
from phalanx_train.store import secret
from phalanx_train.store.endpoint import Endpoint

REPLICATED_JOB = "node"
GPU = "nvidia.com/gpu"
SECRETS = "/etc/phalanx"
SHARED_MEMORY = "/dev/shm"
ETCD_USER = "PHALANX_ETCD_USER"

_MAX_NAME = 63
_MAX_ANNOTATION_BYTES = 250 << 10  # the API server takes 256 KiB, and JobSet adds its own
_JOIN_TIMEOUT = 1800  # the Job controller waits up to ten minutes to replace a pod, and then an image is pulled
_TORCHRUN_SHUTDOWN_TIMEOUT = 30
_FORBIDDEN_FLAGS = {
    "nnodes": "give --nodes",
    "spares_in_nnodes": "give --spares",
    "rdzv_endpoint": "give --etcd",
    "rdzv_id": "the id is the JobSet's",
    "standalone": "the pods meet at --etcd",
    "node_id": "each pod has a name of its own",
    "node_rank": "every pod would have the same",
}
_NEEDS = {"gang_policy": "gang", "queue_priority": "queue", "require_topology": "queue", "prefer_topology": "queue"}


@dataclass(frozen=True, kw_only=True)
class RenderRequest:
    """The job that is to be rendered."""

    flags: Namespace  # of `render`
    run: Namespace  # of `phalanx-run`, as each pod will read them
    command: list[str]
    env: dict[str, str]
    volumes: dict[str, str]  # by path: its claim
    min_nodes: int
    max_nodes: int

    @property
    def pods(self) -> int:
        """The number of pods, spares included."""
        return self.max_nodes + int(self.flags.spares)

    @property
    def job_secret(self) -> str:
        """The name of the Secret whose `token` is the job's secret."""
        return str(self.flags.job_secret or f"{self.flags.name}-phalanx-secret")

    @property
    def workers(self) -> int:
        """The number of workers on each pod; 0 if only the pod can tell."""
        given = self.run.nproc_per_node
        if given.isdecimal():
            return int(given)
        return int(self.flags.gpus) if given in ("gpu", "auto") else 0

    @property
    def resources(self) -> dict[str, str | int]:
        """What each pod asks for, by resource."""
        flags = self.flags
        asked = {"cpu": flags.cpu, "memory": flags.memory, GPU: flags.gpus}
        return {name: amount for name, amount in asked.items() if amount} | pairs(flags.resource)

    @property
    def claims(self) -> dict[str, str]:
        """Each pod's ResourceClaimTemplates, by the name that it has for each."""
        return {f"devices-{index}": each for index, each in enumerate(self.flags.resource_claim)}

    @property
    def shutdown_timeout(self) -> int:
        """The pods' `--shutdown-timeout`, in seconds."""
        return int(self.run.shutdown_timeout)

    @property
    def cold_timeout(self) -> int:
        """The seconds in which a job that stops writes to the cold tier, once its workers have ended."""
        return math.ceil(float(self.run.cold_timeout))

    @property
    def metrics_port(self) -> int | None:
        """The port of `--metrics-port`; None if there is no fixed one."""
        port = (self.run.metrics_port or "").rpartition(":")[2]
        return int(port) if port.isdecimal() and 0 < int(port) < 65536 else None


def request_of(flags: Namespace) -> RenderRequest:
    """Check the flags of `render`, and those that it passes on to `phalanx-run`."""
    command = flags.command[1:] if flags.command[:1] == ["--"] else flags.command
    if not command:
        raise UsageError("name the script after `--`, behind any flags for phalanx-run")
    for text in (*command, *flags.env, *flags.annotation, *flags.volume, flags.cold_dir or ""):
        if SURROGATE.search(text):
            raise UsageError(f"{text[:80]!r} is not UTF-8, as all text in a manifest must be")
    if len("".join(flags.annotation).encode()) > _MAX_ANNOTATION_BYTES:
        raise UsageError(f"a pod's annotations may have {_MAX_ANNOTATION_BYTES >> 10} KiB in all")
    least, _, most = flags.nodes.partition(":")
    if not 0 < int(least) <= int(most or least) <= MAX_NODES:
        raise UsageError(f"--nodes must be N or MIN:MAX, with 1 <= MIN <= MAX <= {MAX_NODES}, not {flags.nodes!r}")
    env = _variables(flags)
    request = RenderRequest(
        flags=flags,
        run=_parse_run_flags(command, env),
        command=command,
        env=env,
        volumes=_volumes(flags),
        min_nodes=int(least),
        max_nodes=int(most or least),
    )
    for check in (_check_name, _check_etcd, _check_cold_dir, _check_admission, _check_layout, _check_run):
        check(request)
    return request


def pairs(texts: list[str]) -> dict[str, str]:
    """The values of a repeated KEY=VALUE flag, as a dict."""
    return {key: value for key, _, value in (text.partition("=") for text in texts)}


def _variables(flags: Namespace) -> dict[str, str]:
    """The pods' environment. Settings go there, so that `phalanx status` has them too and the user's flags win."""
    defaults = {
        "PET_NPROC_PER_NODE": str(flags.gpus or 1),
        "PET_SHUTDOWN_TIMEOUT": str(_TORCHRUN_SHUTDOWN_TIMEOUT),
        "PET_RDZV_CONF": f"join_timeout={_JOIN_TIMEOUT}",
    }
    ours = {
        "PET_NNODES": flags.nodes,
        "PET_RDZV_ENDPOINT": flags.etcd,
        "PET_COLD_DIR": flags.cold_dir,
        pod_identity.PROBE_PORT: str(flags.probe_port),
        pod_identity.LEVELS: flags.topology_levels,
        "PHALANX_ETCD_CACERT": flags.etcd_ca_secret and f"{SECRETS}/etcd-ca/ca.crt",
        "PHALANX_ETCD_CERT": flags.etcd_cert_secret and f"{SECRETS}/etcd-cert/tls.crt",
        "PHALANX_ETCD_KEY": flags.etcd_cert_secret and f"{SECRETS}/etcd-cert/tls.key",
        "PHALANX_ETCD_PASSWORD_FILE": flags.etcd_user_secret and f"{SECRETS}/etcd-user/password",
    }
    ours, given = {name: value for name, value in ours.items() if value}, pairs(flags.env)
    for name, flag in (("PHALANX_ETCD_PASSWORD", "--etcd-user-secret"), (secret.VARIABLE, "--job-secret")):
        if name in given:
            raise UsageError(f"--env {name} would put a secret in the manifest; give {flag}")
    downward = (variable for variable, _ in pod_identity.DOWNWARD.values())
    taken = {*ours, *downward, pod_identity.POD_IP, pod_identity.SWITCH}
    if clash := given.keys() & (taken | {ETCD_USER} if flags.etcd_user_secret else taken):
        raise UsageError(f"--env cannot set {min(clash)}, on which the rendered JobSet relies")
    return ours | defaults | given


@contextlib.contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Replace this shell's PET_* and PHALANX_* variables with the pod's, for the block."""
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith(("PET_", "PHALANX_"))}
    shown = {name: value for name, value in variables.items() if name.startswith("PET_")}
    os.environ.update(shown)
    try:
        yield
    finally:
        for name in shown:
            del os.environ[name]
        os.environ.update(hidden)


def _parse_run_flags(command: list[str], env: dict[str, str]) -> Namespace:
    with _environment({name: env[name] for name in ("PET_NNODES", "PET_RDZV_ENDPOINT") if name in env}):
        bare = parse_flags(["script"])
    with _environment(env):
        try:
            run = parse_flags(command)
        except UsageError as error:
            raise UsageError(f"phalanx-run would refuse this: {error}") from None
    for name, remedy in _FORBIDDEN_FLAGS.items():
        if getattr(run, name) != getattr(bare, name):
            raise UsageError(f"a rendered JobSet takes no --{name.replace('_', '-')}: {remedy}")
    return run


def _volumes(flags: Namespace) -> dict[str, str]:
    volumes: dict[str, str] = {}
    for claim, _, given in (each.partition(":") for each in flags.volume):
        path = os.path.normpath(given)
        if path in (*volumes, "/", SHARED_MEMORY) or PurePosixPath(path).is_relative_to(SECRETS):
            raise UsageError(f"--volume {claim}:{given}: something else is mounted there")
        volumes[path] = claim
    return volumes


def _check_name(request: RenderRequest) -> None:
    suffix = f"-{REPLICATED_JOB}-0-{request.pods - 1}-abcde"
    if len(request.flags.name + suffix) > _MAX_NAME:
        raise UsageError(
            f"--name may have {_MAX_NAME - len(suffix)} characters, not {len(request.flags.name)}: "
            f"the last pod is called NAME{suffix}, and that may have {_MAX_NAME}"
        )


def _check_etcd(request: RenderRequest) -> None:
    flags = request.flags
    with _environment({}):
        endpoint = Endpoint.parse(flags.etcd)
    if endpoint.embedded:
        raise UsageError("--etcd must begin with etcd:// or etcds://: an embedded store would die with its pod")
    if (flags.etcd_ca_secret or flags.etcd_cert_secret) and not endpoint.credentials.tls:
        raise UsageError("--etcd-ca-secret and --etcd-cert-secret are for TLS; give --etcd with etcds://")


def _check_cold_dir(request: RenderRequest) -> None:
    cold_dir = request.run.cold_dir
    if cold_dir is None:
        for name in ("every", "resume", "keep"):
            if getattr(request.run, f"cold_{name}") is not None:
                raise UsageError(f"--cold-{name} needs --cold-dir")
    elif "://" not in cold_dir and not any(
        map(PurePosixPath(os.path.normpath(cold_dir)).is_relative_to, request.volumes)
    ):
        raise UsageError(f"--cold-dir {cold_dir} is on no --volume, so each pod would have its own and lose it")


def _check_admission(request: RenderRequest) -> None:
    flags = request.flags
    for name, needed in _NEEDS.items():
        if getattr(flags, name) and not getattr(flags, needed):
            raise UsageError(f"--{name.replace('_', '-')} needs --{needed}")
    if flags.volcano_queue and flags.scheduler != "volcano":
        raise UsageError("--volcano-queue needs --scheduler volcano")
    if len(chosen := [name for name in ("gang", "queue", "scheduler") if getattr(flags, name)]) > 1:
        raise UsageError(f"--{chosen[0]} cannot go with --{chosen[1]}: each would decide when and where the pods start")
    if flags.require_topology and flags.prefer_topology:
        raise UsageError("--require-topology cannot go with --prefer-topology: Kueue takes only one")
    if flags.queue and not request.run.cold_dir:
        raise UsageError("--queue needs --cold-dir: Kueue preempts a job by deleting all its pods, and their RAM")
    if flags.queue and not any(parse_quantity(str(amount)) for amount in request.resources.values()):
        raise UsageError("--queue needs --gpus, --cpu or --memory: Kueue would put pods that ask for none on one Node")
    if flags.gang and flags.topology_levels:
        raise UsageError("--topology-levels cannot go with --gang; name the labels in a --gang-policy, which both use")
    if flags.gang and flags.share_nodes:
        raise UsageError("--share-nodes cannot go with --gang, which gives each pod a Node of its own")


def _check_layout(request: RenderRequest) -> None:
    flags, run = request.flags, request.run
    if not request.workers:
        if flags.gang or run.nproc_per_node not in ("auto", "cpu", "xpu"):
            raise UsageError(f"--nproc-per-node {run.nproc_per_node}: give a number of workers, 1 or more")
    elif not Layout(request.workers, run.tp, run.pp).templates(request.min_nodes, request.max_nodes):
        grid = f"--tp {run.tp} x --pp {run.pp}"
        raise UsageError(
            f"--nodes {flags.nodes} with {request.workers} workers on each is not a whole multiple of {grid}"
        )


def _check_run(request: RenderRequest) -> None:
    conf = split_conf(request.run.rdzv_conf)
    if "password" in conf:
        raise UsageError("--rdzv-conf password would put a secret in the manifest; give --etcd-user-secret")
    parse_conf(conf)
    if not 0 <= request.shutdown_timeout < 2**30:
        raise UsageError(f"--shutdown-timeout cannot be {request.shutdown_timeout}")
    if request.cold_timeout >= 2**30:
        raise UsageError(f"--cold-timeout cannot be {request.cold_timeout}")
    if request.metrics_port == request.flags.probe_port:
        raise UsageError(f"--metrics-port {request.metrics_port} is the probes'; give --probe-port another")
