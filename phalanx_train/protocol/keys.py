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
    """The keys and key ranges of one job."""

    job_id: str

    @classmethod
    def of(cls, key: str) -> "Keys":
        """The job that a key under `JOBS` or `CLAIMS` belongs to."""
        return cls(unquote(key.split("/")[3]))

    @property
    def title(self) -> str:
        """What a message calls this job."""
        return title_of(self.job_id)

    @property
    def everything(self) -> Span:
        """All of the job's keys but its claim."""
        return self._under("")

    @property
    def _shared(self) -> Span:
        """What every agent knows: the job's record and the accusations. Engines watch everything."""
        return self._under("board/")

    @property
    def notices(self) -> Span:
        """What every agent watches: the accusations and the amendment, which sort before the job's record."""
        return Span(self._shared.start, self.job)

    @property
    def amendment(self) -> str:
        """The key of the latest change to the job's record."""
        return self._shared.start + "amendment"

    @property
    def job(self) -> str:
        """The key of the job's record."""
        return self._shared.start + "job"

    @property
    def accusations(self) -> Span:
        """The keys of all accusations."""
        return self._under("board/accused/")

    @property
    def agents(self) -> Span:
        """The keys of all agents' records."""
        return self._under("agents/")

    @property
    def seals(self) -> Span:
        """The keys of all seals, the oldest first."""
        return self._under("seals/")

    @property
    def tally(self) -> str:
        """The key of how the job's time was spent. It is for the operator, and no decision rests on it."""
        return self.everything.start + "tally"

    @property
    def claim(self) -> str:
        """The key that lists the shared nodes that the job owns."""
        return CLAIMS.start + quote(self.job_id, safe="")

    def accusation(self, incarnation: str) -> str:
        """The key of the accusation against one incarnation of an agent."""
        return self.accusations.start + incarnation

    def agent(self, node: str) -> str:
        """The key of one agent's record."""
        return self.agents.start + quote(node, safe="")

    def seal(self, checkpoint: Checkpoint) -> str:
        """The key of one checkpoint's seal."""
        return f"{self.seals.start}{checkpoint.epoch:012}-{checkpoint.step:020}"

    def seals_before(self, checkpoint: Checkpoint) -> Span:
        """The keys of the seals that are older than `checkpoint`."""
        return Span(self.seals.start, self.seal(checkpoint))

    def seals_after(self, checkpoint: Checkpoint) -> Span:
        """The keys of the seals that are newer than `checkpoint`."""
        return Span(self.seal(checkpoint) + "+", self.seals.end)

    def _under(self, folder: str) -> Span:
        return Span.prefix(f"{JOBS.start}{quote(self.job_id, safe='')}/{folder}")
