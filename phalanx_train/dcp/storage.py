"""`Writer` and `Reader`: DCP's storage interface, on the worker's `Client`."""

import dataclasses
import operator
import os
from typing import Any

from torch.distributed.checkpoint import (
    DefaultLoadPlanner,
    DefaultSavePlanner,
    LoadPlan,
    LoadPlanner,
    Metadata,
    SavePlan,
    SavePlanner,
    StorageReader,
    StorageWriter,
)
from torch.distributed.checkpoint.staging import AsyncStager
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from phalanx_train.compat.dcp import caches_plans
from phalanx_train.dcp import client
from phalanx_train.errors import StateError


def latest_step() -> int | None:
    """The step of the checkpoint to resume from, or of this process's last save; None if there is neither.

    Every rank calls it before it trains. Outside `phalanx-run` it is always None.
    """
    return current.latest_step() if (current := client.current()) else None


class Writer(StorageWriter, AsyncStager):
    """Saves a state dict as the checkpoint of a step. Outside `phalanx-run` it saves nothing.

    Each rank stores all of its own entries, whichever rank DCP would have chosen for each. Under `async_save` the
    writer is its own stager, so that each tensor is copied once.

    Args:
        step: the same on every rank, and greater than at the last save. Step 0 is the start, and is not stored.
    """

    def __init__(self, step: int) -> None:
        self._step = operator.index(step)
        self._is_saved = False
        self._client = client.current()  # kept, since the thread of an `async_save` may outlast the epoch

    def __getstate__(self) -> dict[str, Any]:
        """`async_save` may send the writer to another process, which has no agent, and needs none after `stage`."""
        if self._client and not self._is_saved:
            self._client.check_thread()
        return vars(self) | {"_client": None}

    @property
    def should_synchronize_after_execute(self) -> bool:
        """False, since `stage` leaves nothing to wait for."""
        return False

    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Take the snapshot, and leave DCP nothing to write."""
        if self._client:
            planner = DefaultSavePlanner()
            planner.set_up_planner(state_dict)
            self._save(self._client, planner)
        return {}

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        """An empty plan, so that the coordinator has nothing to gather or to deduplicate."""
        return dataclasses.replace(plan, items=[], planner_data={}) if self._client else plan

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        """Take the snapshot, unless `stage` has, and wait until it has left the GPU."""
        if current := self._client:
            if type(planner) is not DefaultSavePlanner or not planner.flatten_state_dict or caches_plans(planner):
                raise current.refusal("a Writer stores the state dict as it is, and takes no planner; leave that out")
            if planner.state_dict or not self._is_saved:
                self._save(current, planner)
            current.wait_for_copy()
        return _done([])

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        """Ignore the id: the step names the checkpoint."""

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        """Do nothing."""

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        """The plans as they are."""
        return plans

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        """Do nothing: the agents seal the checkpoint while training goes on."""

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        """False, since no id leads to this storage."""
        return False

    def _save(self, current: client.Client, planner: DefaultSavePlanner) -> None:
        current.save(self._step, planner.state_dict, planner.mappings)
        self._is_saved = True


class Reader(StorageReader):
    """Loads the checkpoint that the job resumes from, at any world size, and restores the rank's random state.

    Raises `StateError` if `latest_step()` is None.
    """

    def __init__(self) -> None:
        # Here and not in `read_metadata`, whose errors DCP replaces with its own.
        if (current := client.current()) is None:
            raise StateError(client.NO_CHECKPOINT)
        current.saved_entries()

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        """The names, dtypes and shapes of the checkpoint's entries."""
        return _client().saved_entries().metadata()

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        """Fill the state dict."""
        if type(planner) is not DefaultLoadPlanner or not planner.flatten_state_dict:
            raise StateError("a Reader takes no planner but DefaultLoadPlanner, with flatten_state_dict=True")
        _client().load(plan, planner)
        return _done(None)

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        """Ignore the id: the job has chosen the checkpoint."""

    def set_up_storage_reader(self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        """Do nothing."""

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        """The plan as it is."""
        return plan

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        """The plans as they are."""
        return plans

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        """False, since no id leads to this storage."""
        return False


def _client() -> client.Client:
    current = client.current()
    assert current
    return current


def _done(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future
