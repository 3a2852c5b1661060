"""Whether this process is in a JobSet's pod, and in which. Nothing here calls the API server."""

import base64
import contextlib
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path

UID_LABEL = "jobset.sigs.k8s.io/jobset-uid"
NAME_LABEL = "jobset.sigs.k8s.io/jobset-name"
ATTEMPT_LABEL = "jobset.sigs.k8s.io/restart-attempt"
KUEUE = "kueue.x-k8s.io"  # the prefix of its labels and annotations

SWITCH = "PHALANX_KUBERNETES"
LEVELS = "PHALANX_TOPOLOGY_LEVELS"
PROBE_PORT = "PHALANX_PROBE_PORT"
POD_IP = "PHALANX_POD_IP"

LIVE, READY = "/livez", "/readyz"  # the paths of the kubelet's probes

DOWNWARD = {
    "name": ("PHALANX_POD_NAME", "metadata.name"),
    "uid": ("PHALANX_POD_UID", "metadata.uid"),
    "namespace": ("PHALANX_POD_NAMESPACE", "metadata.namespace"),
    "node": ("PHALANX_NODE_NAME", "spec.nodeName"),
    "jobset": ("PHALANX_JOBSET_UID", f"metadata.labels['{UID_LABEL}']"),
    "attempt": ("PHALANX_JOBSET_ATTEMPT", f"metadata.labels['{ATTEMPT_LABEL}']"),
}
"""By field of `PodIdentity`: its variable, and where the downward API has it."""

_MAX_TOKEN_BYTES = 1 << 16
_MAX_POD_NAME, _MAX_NODE_NAME = 63, 180  # an agent's name has 253 characters at most
_AGENT = re.compile(r"(?P<pod>[a-z0-9.-]+)\.[0-9a-f]{8}@(?P<node>[a-z0-9.-]*)")


@dataclass(frozen=True, kw_only=True)
class PodIdentity:
    """A pod's names and ids. What is not known is empty."""

    name: str = ""
    uid: str = ""
    namespace: str = ""
    node: str = ""
    jobset: str = ""  # its uid
    attempt: str = ""

    @property
    def job_id(self) -> str:
        """The JobSet's uid, with its attempt after a restart, so that one attempt's verdict does not end the next."""
        return self.jobset if self.attempt in ("", "0") or not self.jobset else f"{self.jobset}-{self.attempt}"

    @property
    def agent(self) -> str:
        """The agent's name. It includes the uid, since two pods can share an index or a node."""
        if not (self.name and self.uid):
            return ""
        return f"{self.name[:_MAX_POD_NAME]}.{self.uid[:8]}@{self.node[:_MAX_NODE_NAME]}"


def answers_to(agent: str, name: str) -> bool:
    """Whether `name` is that of the agent's pod, or of its pod's node."""
    match = _AGENT.fullmatch(agent)
    return match is not None and (match["pod"] == name or match["node"] == name[:_MAX_NODE_NAME])


def without_node(agent: str) -> str:
    """The name that a pod's agent would have if its Node were not known."""
    return "".join(agent.partition("@")[:2])


def account_folder() -> Path:
    """The folder with the service account's token and CA certificate."""
    return Path(os.environ.get("PHALANX_SERVICE_ACCOUNT_DIR") or "/var/run/secrets/kubernetes.io/serviceaccount")


def identify() -> PodIdentity | None:
    """This pod's identity, or None if it is not a JobSet's.

    Without the downward API's variables this guesses from the pod's name, and only its labels can confirm that.
    """
    given = {field: value for field, (variable, _) in DOWNWARD.items() if (value := os.environ.get(variable))}
    index = os.environ.get("JOB_COMPLETION_INDEX", "")
    if os.environ.get(SWITCH) == "0" or not (given or index):
        return None
    pod = PodIdentity(**_token_claims() | given)
    # The JobSet, the replicated job, the Job's index, the pod's, and five characters that the API server draws.
    if pod.jobset or (index and re.fullmatch(rf".+-.+-\d{{1,4}}-{re.escape(index)}-[a-z0-9]{{5}}", pod.name)):
        return pod
    return None


def _token_claims() -> dict[str, str]:
    """The identity in a projected token, which names its pod, and from Kubernetes 1.30 its node."""
    if "KUBERNETES_SERVICE_HOST" in os.environ:
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            with open(account_folder() / "token", "rb") as file:
                payload = file.read(_MAX_TOKEN_BYTES).split(b".")[1]
            claims = json.loads(base64.urlsafe_b64decode(payload + b"=="))["kubernetes.io"]
            pod, node = claims["pod"], claims.get("node", {}).get("name", "")
            found = {"name": pod["name"], "uid": pod["uid"], "namespace": claims["namespace"], "node": node}
            return {field: str(value) for field, value in found.items()}
    return {}
