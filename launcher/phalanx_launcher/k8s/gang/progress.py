"""The epoch and the last seal of a gang's job."""

from phalanx_launcher.k8s.gang.model import GangClaim, Progress, Stage
from phalanx_launcher.k8s.gang.world import Gang
from phalanx_train.protocol.keys import Keys
from phalanx_train.protocol.records import Job, Phase, RecordError, Seal, decode
from phalanx_train.store.interface import Store
from phalanx_train.store.types import Span


def job_id_of(gang: Gang, claim: GangClaim) -> str:
    """The job to look at; "" if there is none, or if its pods are over and its verdict is already shown."""
    given = "" if isinstance(claim.spec, str) else claim.spec.job_id
    pods = gang.at(Stage.BOUND) or [pod for pod in gang.at(Stage.OVER) if pod.node and not claim.progress.id]
    job_id = given or next((pod.job_id for pod in pods if pod.job_id), claim.progress.id)
    settled = job_id == claim.progress.id and claim.progress.phase in (Phase.SUCCEEDED, Phase.FAILED)
    return "" if settled and not gang.tenure else job_id


async def read_progress(store: Store, job_id: str) -> Progress | None:
    keys = Keys(job_id)
    if not (jobs := (await store.read(Span(keys.job))).entries):
        return None
    seals = (await store.read(keys.seals)).entries
    try:
        job = decode(keys.job, jobs[0].value, Job)
        sealed = decode(seals[-1].key, seals[-1].value, Seal).checkpoint if seals else None
    except RecordError:  # another version's job
        return None
    return Progress(job_id, job.phase, job.epoch, sealed.epoch if sealed else None, sealed.step if sealed else None)
