"""How the operator's commands name a job, and read it from its store."""

import contextlib
import os
from argparse import ArgumentParser, Namespace
from collections.abc import AsyncIterator, Iterable

from phalanx_train.engine.settings import split_conf
from phalanx_train.errors import InfrastructureError, PhalanxError
from phalanx_train.protocol.keys import CLAIMS, JOBS, UNNAMED, Keys
from phalanx_train.protocol.view import ANSWER_WINDOW, RecordCache, View
from phalanx_train.store.endpoint import Endpoint
from phalanx_train.store.mirror import Mirror
from phalanx_train.store.types import Store, StoreUnavailableError
from phalanx_train.util.escaping import printable

_TIMEOUT = 5.0  # seconds for each member of the store


def add_job_flags(parser: ArgumentParser, default_id: str | None = UNNAMED) -> None:
    """Add --json and the flags that name a job, whose defaults come from torchrun's PET_* variables."""
    flags = ("endpoint", "localhost", "store"), ("id", default_id, "id"), ("conf", "", "TLS files and user for etcd")
    for name, default, meaning in flags:
        parser.add_argument(
            f"--rdzv-{name}",
            f"--rdzv_{name}",
            default=os.environ.get(f"PET_RDZV_{name.upper()}", default),
            help=f"the job's {meaning}, as given to phalanx-run",
        )
    parser.add_argument("--json", action="store_true", help="print JSON")


def endpoint_of(flags: Namespace) -> Endpoint:
    """The store that --rdzv-endpoint and --rdzv-conf name."""
    return Endpoint.parse(flags.rdzv_endpoint, split_conf(getattr(flags, "rdzv_conf", "")))


@contextlib.asynccontextmanager
async def connected(endpoint: Endpoint) -> AsyncIterator[Store]:
    """A client of the store, closed on exit. A store that does not answer raises `InfrastructureError`."""
    store = endpoint.client(_TIMEOUT)
    try:
        yield store
    except StoreUnavailableError as error:
        raise InfrastructureError(f"no store answered at {endpoint}: {error}") from None
    finally:
        await store.close()


async def job_ids(store: Store) -> list[str]:
    """The sorted ids of all jobs in the store."""
    keys = (entry.key for entry in (await store.read(JOBS)).entries)
    return sorted(Keys.of(key).job_id for key in keys if key == Keys.of(key).job)


async def view_of(store: Store, endpoint: Endpoint, job_id: str) -> View:
    """Read a job's records once. If there is no such job, the error lists those that there are."""
    cache = RecordCache(Keys(printable(job_id)))
    for span in (CLAIMS, cache.keys.everything):
        await Mirror(store, span, lambda changes: cache.apply(changes, 0)).refresh()
    if view := cache.view(now=ANSWER_WINDOW):
        return view
    wanted = "without --rdzv-id" if job_id == UNNAMED else job_id
    others = f"its jobs are: {listing(ids)}" if (ids := await job_ids(store)) else "it has no job at all"
    raise PhalanxError(f"{endpoint} has no job {wanted}; {others}")


def listing(ids: Iterable[str]) -> str:
    """Up to 20 job ids, for a message."""
    return ", ".join("one without --rdzv-id" if job_id == UNNAMED else job_id for job_id in sorted(ids)[:20])
