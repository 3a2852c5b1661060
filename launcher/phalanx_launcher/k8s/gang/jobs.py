"""What the controller reads of a gang's job in etcd: its progress, and which of its pods train."""

from phalanx_launcher.config.pod_identity import PodIdentity, without_node
from phalanx_launcher.k8s.gang.model import GangClaim, JobProgress, Pod, PodStage, WideJob
from phalanx_launcher.k8s.gang.world import GangState
from phalanx_train.protocol.keys import Keys
from phalanx_train.protocol.moves import wants_to_tighten
from phalanx_train.protocol.records import Checkpoint, Job, RecordError, Seal, decode
from phalanx_train.store.types import Span, Store


def job_id_of(gang: GangState, claim: GangClaim) -> str:
    """The id of the gang's job; "" if there is none, or if its pods are over and its verdict is already shown."""
    given = "" if isinstance(claim.spec, str) else claim.spec.job_id
    pods = gang.at(PodStage.BOUND) or gang.at(PodStage.WAITING) or ([] if claim.progress.id else gang.at(PodStage.OVER))
    job_id = given or next((pod.job_id for pod in pods if pod.job_id), claim.progress.id)
    settled = job_id == claim.progress.id and claim.progress.is_settled
    return "" if settled and not gang.allocation and not gang.at(PodStage.WAITING) else job_id


def is_its_own(gang: GangState, job: Job) -> bool:
    """Whether the job's record names the gang's pods. A claim or a label could name any job, of any namespace."""
    launches = {pod.job_id for pod in gang.pods} | {gang.claim.progress.launch if gang.claim else ""}
    agents = tuple(map(_agent_prefix, gang.pods))
    return job.spec.launch in launches - {""} or any(peer.node.startswith(agents) for peer in job.holders)


async def read_job(store: Store, gang: GangState, job_id: str) -> tuple[Job, Checkpoint | None] | None:
    """The job's record and its newest checkpoint; None unless it is the gang's own."""
    keys = Keys(job_id)
    if not (jobs := (await store.read(Span(keys.job))).entries):
        return None
    seals = (await store.read(keys.seals)).entries
    try:
        job = decode(keys.job, jobs[0].value, Job)
        sealed = decode(seals[-1].key, seals[-1].value, Seal).checkpoint if seals else None
    except RecordError:  # another version's job
        return None
    return (job, sealed) if is_its_own(gang, job) else None


def progress_of(job_id: str, job: Job, sealed: Checkpoint | None) -> JobProgress:
    """What a claim's status shows of its job."""
    return JobProgress(
        id=job_id,
        phase=job.phase,
        epoch=job.epoch,
        sealed_epoch=sealed.epoch if sealed else None,
        sealed_step=sealed.step if sealed else None,
        launch=job.spec.launch,
        exit_code=int(job.exit_code) if job.phase.final else None,
    )


def wide_job(gang: GangState, job: Job, sealed: Checkpoint | None) -> WideJob | None:
    """The parts that the gang's running pods have in the job, if that would tighten now, given nearer spares."""
    if not wants_to_tighten(job, sealed):
        return None
    pods = {_agent_prefix(pod): pod.uid for pod in gang.at(PodStage.BOUND) if pod.ran}
    members, keepers, barred = (
        tuple(pods.get(without_node(each.node), "") for each in agents)
        for agents in (job.members, job.keepers, job.barred)
    )
    spares = tuple(pod for pod in pods.values() if pod not in members)
    return WideJob(members, spares, frozenset(spares).difference(keepers), frozenset(barred)) if all(members) else None


def _agent_prefix(pod: Pod) -> str:
    """The name of the pod's agent, up to its Node's."""
    return PodIdentity(name=pod.name, uid=pod.uid).agent
