"""The epoch and the last seal of a gang's job."""

from phalanx_launcher.config.pod_identity import PodIdentity
from phalanx_launcher.k8s.gang.model import GangClaim, JobProgress, PodStage
from phalanx_launcher.k8s.gang.world import GangState
from phalanx_train.protocol.keys import Keys
from phalanx_train.protocol.records import Job, RecordError, Seal, decode
from phalanx_train.store.interface import Store
from phalanx_train.store.types import Span


def job_id_of(gang: GangState, claim: GangClaim) -> str:
    """The job to look at; "" if there is none, or if its pods are over and its verdict is already shown."""
    given = "" if isinstance(claim.spec, str) else claim.spec.job_id
    pods = gang.at(PodStage.BOUND) or gang.at(PodStage.WAITING) or ([] if claim.progress.id else gang.at(PodStage.OVER))
    job_id = given or next((pod.job_id for pod in pods if pod.job_id), claim.progress.id)
    settled = job_id == claim.progress.id and claim.progress.is_settled
    return "" if settled and not gang.allocation and not gang.at(PodStage.WAITING) else job_id


def is_its_own(gang: GangState, job: Job) -> bool:
    """A claim or a label can name any job, of any namespace. So the job's own record must name the pods."""
    launches = {pod.job_id for pod in gang.pods} | {gang.claim.progress.launch if gang.claim else ""}
    agents = tuple(PodIdentity(name=pod.name, uid=pod.uid).agent for pod in gang.pods)  # but for the node
    return job.spec.launch in launches - {""} or any(peer.node.startswith(agents) for peer in job.holders)


async def read_progress(store: Store, gang: GangState, job_id: str) -> JobProgress | None:
    keys = Keys(job_id)
    if not (jobs := (await store.read(Span(keys.job))).entries):
        return None
    seals = (await store.read(keys.seals)).entries
    try:
        job = decode(keys.job, jobs[0].value, Job)
        sealed = decode(seals[-1].key, seals[-1].value, Seal).checkpoint if seals else None
    except RecordError:  # another version's job
        return None
    if not is_its_own(gang, job):
        return None
    epoch, step = (sealed.epoch, sealed.step) if sealed else (None, None)
    exit_code = int(job.exit_code) if job.phase.final else None
    return JobProgress(job_id, job.phase, job.epoch, epoch, step, job.spec.launch, exit_code)
