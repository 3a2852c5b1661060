"""What is to be rendered. Whatever would fail in the cluster is refused here."""

import contextlib
import math
import os
from argparse import Namespace
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath

from phalanx_launcher.config import pod_identity
from phalanx_launcher.config.flags import parse_flags
from phalanx_launcher.config.options import MAX_NODES
from phalanx_launcher.k8s.render.values import pairs
from phalanx_train.engine.settings import parse_conf, split_conf
from phalanx_train.errors import UsageError
from phalanx_train.planner import Layout
from phalanx_train.store import secret
from phalanx_train.store.endpoint import Endpoint

REPLICATED_JOB = "node"
SECRETS = "/etc/phalanx"
SHARED_MEMORY = "/dev/shm"
ETCD_USER = "PHALANX_ETCD_USER"

_MAX_NAME = 63
_JOIN_TIMEOUT = 1800  # the Job controller waits up to ten minutes to replace a pod, and then an image is pulled
_TORCHRUN_SHUTDOWN_TIMEOUT = 30
_SETTLED = {
    "nnodes": "give --nodes",
    "rdzv_endpoint": "give --etcd",
    "rdzv_id": "the id is the JobSet's",
    "standalone": "the pods meet at --etcd",
    "node_id": "each pod has a name of its own",
    "node_rank": "every pod would have the same",
}


@dataclass(frozen=True)
class RenderRequest:
    flags: Namespace  # of `render`
    run: Namespace  # of `phalanx-run`, as each pod will read them
    command: list[str]
    env: dict[str, str]
    volumes: dict[str, str]  # by path: its claim
    min_nodes: int
    max_nodes: int

    @property
    def pods(self) -> int:
        return self.max_nodes + int(self.flags.spares)

    @property
    def job_secret(self) -> str:
        """The name of the Secret whose `token` is the job's secret."""
        return str(self.flags.job_secret or f"{self.flags.name}-phalanx-secret")

    @property
    def workers(self) -> int:
        """On each pod; 0 if only the pod can tell."""
        given = self.run.nproc_per_node
        return int(given) if given.isdecimal() else int(self.flags.gpus) * (given in ("gpu", "auto"))

    @property
    def shutdown_timeout(self) -> int:
        return int(self.run.shutdown_timeout)

    @property
    def cold_timeout(self) -> int:
        """The seconds in which a job that stops writes to the cold tier, once its workers have ended."""
        return math.ceil(float(self.run.cold_timeout))

    @property
    def metrics_port(self) -> int | None:
        port = (self.run.metrics_port or "").rpartition(":")[2]
        return int(port) if port.isdecimal() and 0 < int(port) < 65536 else None


def order_of(flags: Namespace) -> RenderRequest:
    command = flags.command[flags.command[:1] == ["--"] :]
    if not command:
        raise UsageError("name the script after `--`, behind any flags for phalanx-run")
    for text in (*command, *flags.env, *flags.volume, flags.cold_dir or ""):
        if text.encode(errors="replace").decode() != text:
            raise UsageError(f"{text[:80]!r} is not UTF-8, as all text in a manifest must be")
    least, _, most = flags.nodes.partition(":")
    if not 0 < int(least) <= int(most or least) <= MAX_NODES:
        raise UsageError(f"--nodes must be N or MIN:MAX, with 1 <= MIN <= MAX <= {MAX_NODES}, not {flags.nodes!r}")
    env = _variables(flags)
    order = RenderRequest(flags, _as_run(command, env), command, env, _volumes(flags), int(least), int(most or least))
    for check in (_check_name, _check_etcd, _check_cold_dir, _check_layout, _check_run):
        check(order)
    return order


def _variables(flags: Namespace) -> dict[str, str]:
    """Variables, not flags, so that `phalanx status` has them too, and the user's flags win."""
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
    taken = {
        *ours,
        *(variable for variable, _ in pod_identity.DOWNWARD.values()),
        pod_identity.POD_IP,
        pod_identity.SWITCH,
    }
    if clash := given.keys() & (taken | {ETCD_USER} if flags.etcd_user_secret else taken):
        raise UsageError(f"--env cannot set {min(clash)}, on which the rendered JobSet relies")
    return ours | defaults | given


@contextlib.contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    """The pod's settings in place of this shell's."""
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith(("PET_", "PHALANX_"))}
    shown = {name: value for name, value in variables.items() if name.startswith("PET_")}
    os.environ.update(shown)
    try:
        yield
    finally:
        for name in shown:
            del os.environ[name]
        os.environ.update(hidden)


def _as_run(command: list[str], env: dict[str, str]) -> Namespace:
    with _environment({name: env[name] for name in ("PET_NNODES", "PET_RDZV_ENDPOINT") if name in env}):
        bare = parse_flags(["script"])
    with _environment(env):
        try:
            run = parse_flags(command)
        except UsageError as error:
            raise UsageError(f"phalanx-run would refuse this: {error}") from None
    for name, remedy in _SETTLED.items():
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


def _check_name(order: RenderRequest) -> None:
    suffix = f"-{REPLICATED_JOB}-0-{order.pods - 1}-abcde"
    if len(order.flags.name + suffix) > _MAX_NAME:
        raise UsageError(
            f"--name may have {_MAX_NAME - len(suffix)} characters, not {len(order.flags.name)}: "
            f"the last pod is called NAME{suffix}, and that may have {_MAX_NAME}"
        )


def _check_etcd(order: RenderRequest) -> None:
    flags = order.flags
    with _environment({}):
        endpoint = Endpoint.parse(flags.etcd)
    if endpoint.embedded:
        raise UsageError("--etcd must begin with etcd:// or etcds://: an embedded store would die with its pod")
    if (flags.etcd_ca_secret or flags.etcd_cert_secret) and not endpoint.credentials.tls:
        raise UsageError("--etcd-ca-secret and --etcd-cert-secret are for TLS; give --etcd with etcds://")


def _check_cold_dir(order: RenderRequest) -> None:
    cold_dir = order.run.cold_dir
    if cold_dir is None:
        for name in ("every", "resume", "keep"):
            if getattr(order.run, f"cold_{name}") is not None:
                raise UsageError(f"--cold-{name} needs --cold-dir")
    elif "://" not in cold_dir and not any(
        map(PurePosixPath(os.path.normpath(cold_dir)).is_relative_to, order.volumes)
    ):
        raise UsageError(f"--cold-dir {cold_dir} is on no --volume, so each pod would have its own and lose it")


def _check_layout(order: RenderRequest) -> None:
    flags, run = order.flags, order.run
    if flags.gang_policy and not flags.gang:
        raise UsageError("--gang-policy needs --gang")
    if flags.gang and flags.topology_levels:
        raise UsageError("--topology-levels cannot go with --gang; name the labels in a --gang-policy, which both use")
    if flags.gang and flags.share_nodes:
        raise UsageError("--share-nodes cannot go with --gang, which gives each pod a Node of its own")
    if not order.workers:
        if flags.gang or run.nproc_per_node not in ("auto", "cpu", "xpu"):
            raise UsageError(f"--nproc-per-node {run.nproc_per_node}: give a number of workers, 1 or more")
    elif not Layout(order.workers, run.tp, run.pp).templates(order.min_nodes, order.max_nodes):
        grid = f"--tp {run.tp} x --pp {run.pp}"
        raise UsageError(
            f"--nodes {flags.nodes} with {order.workers} workers on each is not a whole multiple of {grid}"
        )


def _check_run(order: RenderRequest) -> None:
    conf = split_conf(order.run.rdzv_conf)
    if "password" in conf:
        raise UsageError("--rdzv-conf password would put a secret in the manifest; give --etcd-user-secret")
    parse_conf(conf)
    if not 0 <= order.shutdown_timeout < 2**30:
        raise UsageError(f"--shutdown-timeout cannot be {order.shutdown_timeout}")
    if order.cold_timeout >= 2**30:
        raise UsageError(f"--cold-timeout cannot be {order.cold_timeout}")
    if order.metrics_port == order.flags.probe_port:
        raise UsageError(f"--metrics-port {order.metrics_port} is the probes'; give --probe-port another")
