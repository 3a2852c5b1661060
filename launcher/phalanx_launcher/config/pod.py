"""The JobSet's pod that an agent runs in, and how that changes its options."""

import logging
from dataclasses import dataclass, replace

from phalanx_launcher.config.pod_identity import PodIdentity
from phalanx_train.errors import InfrastructureError
from phalanx_train.topology.tree import Node

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class AgentPod:
    """What an agent has found out about its pod."""

    identity: PodIdentity
    jobset_in_env: bool  # so each of the job's pods knows its JobSet, whatever the API server does
    here: Node | None  # from its Node and ResourceSlices
    notices: tuple[str, ...]
    warning: str  # what could not be read
    api_unreachable: bool  # so another pod may learn more

    def job_id(self, embedded: bool) -> str:
        """The job's id, from the JobSet; "" to use the default.

        An embedded store has no other job, so there it matters only that every pod comes to the same id.
        """
        if embedded and not self.jobset_in_env:
            return ""
        if not self.identity.job_id:
            self.require("its JobSet's uid")
        return self.identity.job_id

    def require(self, what: str) -> None:
        """Raise `InfrastructureError` if `what` is missing because the API server was unreachable.

        A usage error would fail the whole Job, although this pod's replacement may well get an answer.
        """
        if self.api_unreachable:
            raise InfrastructureError(f"this pod needs {what}, and the API server has not told it")

    def locate(self, given: Node) -> Node:
        """Fill in from the Node's labels and slices what flags, topology files and NVML have left unset."""
        here = self.here or given
        path, nvlink, rails = given.path or here.path, given.nvlink or here.nvlink, given.rails or here.rails
        return replace(given, path=path, nvlink=nvlink, rails=rails)

    def log_location(self) -> None:
        """Log the pod's Node and its place in the topology."""
        if here := self.here:
            facts = {
                "on node": here.name,
                "in": "/".join(here.path),
                "NVLink domain": here.nvlink,
                "GPUs": here.slots,
                "rails": ",".join(here.rails),
            }
            log.info("%s", ", ".join(f"{what} {value}" for what, value in facts.items() if value))
        for notice in self.notices:
            log.info("%s", notice)
