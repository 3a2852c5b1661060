"""Which node keeps causing failures."""

from msgspec.structs import replace

from phalanx_train.protocol.faults import MAX_FUTILE_RESTARTS
from phalanx_train.protocol.moves import barring
from phalanx_train.protocol.records import Concern, Fault, Job, Restarts, Standing, Strike
from phalanx_train.protocol.view import STRIKES

EXCESS = 1.5  # times an even share
REMEMBERED = 8  # failures
FORGOTTEN_AFTER = 3600.0  # seconds, in one epoch


def judge(job: Job, restarts: Restarts) -> Job:
    """The job with a strike for the node that ended its epoch, and that node quarantined if it is one too many."""
    cause, nodes = job.cause, [member.node for member in job.members]
    if not cause or cause.node not in nodes or (job.strikes and job.strikes[-1].epoch == job.epoch):
        return job
    if not (cause.fault is Fault.LOSS or (cause.failure and not cause.failure.echo)):
        return job
    earlier = [strike.node for strike in job.strikes]
    count = earlier.count(cause.node) + 1
    # The last try that a crashing job gets is better spent on another node.
    last_try = cause.fault.counted and restarts.futile == MAX_FUTILE_RESTARTS - 1 and earlier[-1:] == [cause.node]
    if not (_stands_out(count, job) or last_try) or any(concern.node == cause.node for concern in job.barred):
        return replace(job, strikes=(*job.strikes, Strike(job.epoch, cause.node))[-REMEMBERED:])

    others = (strike for strike in job.strikes if strike.node != cause.node)
    job, place = replace(job, strikes=(*others, Strike(job.epoch, ""))), nodes.index(cause.node)
    wronged = [each for each in job.barred if each.standing is Standing.QUARANTINED and each.place == place]
    if wronged and cause.fault.counted:  # the failures have followed the ranks to another node
        return replace(job, barred=tuple(each for each in job.barred if each not in wronged))
    return barring(job, Concern(cause.node, Standing.QUARANTINED, f"{count} failures, the last: {cause.detail}", place))


def _stands_out(count: int, job: Job) -> bool:
    """Failures that fall evenly on a small gang say nothing of any one node."""
    total = 1 + sum(bool(strike.node) for strike in job.strikes)
    return count >= STRIKES and count >= min(total, EXCESS * total / len(job.members))
