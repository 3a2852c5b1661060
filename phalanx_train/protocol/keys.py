"""Where a job's records are in the store."""

from dataclasses import dataclass
from urllib.parse import quote, unquote

from phalanx_train.protocol.records import Checkpoint
from phalanx_train.store.types import Span

JOBS = Span.prefix("/phalanx/jobs/")
CLAIMS = Span.prefix("/phalanx/claims/")
UNNAMED = "none"  # torchrun's default for --rdzv-id


def title_of(job_id: str) -> str:
    """What a message calls a job."""
    return "the job" if job_id == UNNAMED else f"job {job_id}"


@dataclass(frozen=True)
class Keys:
    job_id: str

    @classmethod
    def of(cls, key: str) -> "Keys":
        """The job that a key under `JOBS` or `CLAIMS` belongs to."""
        return cls(unquote(key.split("/")[3]))

    @property
    def title(self) -> str:
        return title_of(self.job_id)

    @property
    def everything(self) -> Span:
        return self._under("")

    @property
    def watcher(self) -> Span:
        """What every agent knows: the job's record and the accusations. Engines watch everything."""
        return self._under("board/")

    @property
    def notices(self) -> Span:
        """What every agent watches: the accusations and the amendment, which sort before the job's record."""
        return Span(self.watcher.start, self.job)

    @property
    def amendment(self) -> str:
        return self.watcher.start + "amendment"

    @property
    def job(self) -> str:
        return self.watcher.start + "job"

    @property
    def accusations(self) -> Span:
        return self._under("board/accused/")

    @property
    def agents(self) -> Span:
        return self._under("agents/")

    @property
    def seals(self) -> Span:
        return self._under("seals/")

    @property
    def tally(self) -> str:
        """How the job's time was spent. It is for the operator, and no decision rests on it."""
        return self.everything.start + "tally"

    @property
    def claim(self) -> str:
        return CLAIMS.start + quote(self.job_id, safe="")

    def accusation(self, incarnation: str) -> str:
        return self.accusations.start + incarnation

    def agent(self, node: str) -> str:
        return self.agents.start + quote(node, safe="")

    def seal(self, checkpoint: Checkpoint) -> str:
        return f"{self.seals.start}{checkpoint.epoch:012}-{checkpoint.step:020}"

    def seals_before(self, checkpoint: Checkpoint) -> Span:
        return Span(self.seals.start, self.seal(checkpoint))

    def seals_after(self, checkpoint: Checkpoint) -> Span:
        return Span(self.seal(checkpoint) + "+", self.seals.end)

    def _under(self, folder: str) -> Span:
        return Span.prefix(f"{JOBS.start}{quote(self.job_id, safe='')}/{folder}")
