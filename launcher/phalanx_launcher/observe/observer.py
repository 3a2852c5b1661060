"""The agent's one handle on all that shows its job."""

from phalanx_launcher.narration import Recovery
from phalanx_launcher.options import Options
from phalanx_train.engine.membership import Membership
from phalanx_train.protocol.records import Job
from phalanx_train.worker.control import ControlPage


class Observer:
    def __init__(self, options: Options, membership: Membership, page: ControlPage) -> None:
        self._membership = membership

    async def run(self) -> None:
        """Once the agent has joined."""

    def recovery(self, job: Job, ranks: range, learnt_at: float, stopped_at: float | None) -> Recovery:
        return Recovery(job, ranks, learnt_at, stopped_at)

    def close(self, exit_code: int) -> None:
        """The agent's last act, whether or not it has joined."""
