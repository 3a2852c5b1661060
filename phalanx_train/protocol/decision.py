"""A decision, and the transactions that change the job's record."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain, islice

from msgspec.structs import replace

from phalanx_train.errors import ExitCode
from phalanx_train.protocol.amendment import publish
from phalanx_train.protocol.records import Job, Phase
from phalanx_train.protocol.view import Seen, View
from phalanx_train.store.types import MAX_OPERATIONS, Delete, Guard, Put, Span, Txn, unchanged


@dataclass(frozen=True)
class Decision:
    """A transaction for the engine to send, and the line that it logs for it."""

    says: str
    txn: Txn
    delay: float = 0.0  # seconds for which an engine holds it back, since a later one may take its place
    rewrites_job: bool = False


def rewrite(
    view: View, job: Job, says: str, guards: Iterable[Guard] = (), writes: Iterable[Put | Delete] = ()
) -> Decision:
    """Replace the job's record, unless it has changed since the view (rule 1).

    Guards come most important first: those that do not fit one transaction are left out (rule 2).
    """
    needed = chain([unchanged(view.keys.job, view.revision)], view.no_new_claims(), guards)
    fitting = tuple(islice(needed, MAX_OPERATIONS))
    txn = Txn(fitting, (*publish(view.keys, Seen(view.job, view.revision), job), *writes))
    return Decision(says, txn, rewrites_job=True)


def conclude(
    view: View,
    job: Job,
    exit_code: ExitCode,
    reason: str = "",
    guards: Iterable[Guard] = (),
    failure: Phase = Phase.FAILED,
) -> Decision:
    """Give the verdict, and free the job's nodes."""
    phase = Phase.SUCCEEDED if exit_code is ExitCode.SUCCESS else failure
    job = replace(job, phase=phase, exit_code=exit_code, reason=reason)
    return rewrite(view, job, f"{phase}: {reason}", guards, [Delete(Span(view.keys.claim))])
