"""The JobSet's pod that an agent runs in, and how that changes its options."""

import logging
from dataclasses import dataclass, replace

from phalanx_launcher.config.pod_identity import PodIdentity
from phalanx_train.errors import InfrastructureError
from phalanx_train.topology.tree import Node

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class AgentPod:
    identity: PodIdentity
    told: bool  # its variables name the JobSet, so each of the job's pods knows it whatever the API server does
    here: Node | None  # from its Node and ResourceSlices
    remarks: tuple[str, ...]
    warning: str  # what could not be read
    away: bool  # the API server did not answer, so another pod may learn more

    def job_id(self, embedded: bool) -> str:
        """An embedded store has no other job, so there it matters only that every pod comes to the same id."""
        if embedded and not self.told:
            return ""
        if not self.identity.job_id:
            self.require("its JobSet's uid")
        return self.identity.job_id

    def require(self, what: str) -> None:
        """A usage error would fail the whole Job, for what this pod's replacement may well be told."""
        if self.away:
            raise InfrastructureError(f"this pod needs {what}, and the API server has not told it")

    def locate(self, given: Node) -> Node:
        """What flags, files and NVML have said stands."""
        here = self.here or given
        return replace(given, path=given.path or here.path, nvlink=given.nvlink or here.nvlink)

    def announce(self) -> None:
        if here := self.here:
            facts = {
                "on node": here.name,
                "in": "/".join(here.path),
                "NVLink domain": here.nvlink,
                "GPUs": here.slots,
                "rails": ",".join(here.rails),
            }
            log.info("%s", ", ".join(f"{what} {value}" for what, value in facts.items() if value))
        for remark in self.remarks:
            log.info("%s", remark)
