"""The DCP adapter's client of the worker's `Checkpointer`: what a save and a load do, and when each is refused."""

import functools
import logging
import os
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping
from types import TracebackType
from typing import Any

import torch
from torch.distributed.checkpoint import CheckpointException, DefaultLoadPlanner, LoadPlan

from phalanx_train.compat import features
from phalanx_train.compat.ddp import Wrapper
from phalanx_train.dcp import entries
from phalanx_train.dcp.buckets import Buckets
from phalanx_train.dcp.entries import Keys
from phalanx_train.dcp.loaders import Loaders
from phalanx_train.dcp.saved import SavedEntries
from phalanx_train.dcp.training import Training
from phalanx_train.errors import StateError
from phalanx_train.shards.layout import OWN
from phalanx_train.util.garbage import uncollected
from phalanx_train.worker import checkpointer, resets
from phalanx_train.worker.contents import random_state
from phalanx_train.worker.drill import digests, hook
from phalanx_train.worker.script_code import is_scripts_code, is_scripts_module, stack
from phalanx_train.worker.snapshot.snapshotter import Snapshotter

log = logging.getLogger(__name__)

NO_CHECKPOINT = "there is no checkpoint to load; call dcp.load under `if ram.latest_step() is not None:`"

_NAME = "phalanx_train.dcp"
_HOW_TO_LOAD = "`if ram.latest_step() is not None: dcp.load(state_dict, storage_reader=ram.Reader())`"


@functools.cache
def current() -> "Client | None":
    """This process's client; None outside `phalanx-run`."""
    return Client(link) if (link := checkpointer.current()) else None


resets.register(current.cache_clear)


class _Contents:
    """What the snapshotter is given: the state dict of the save under way, and the objects behind it."""

    def __init__(self, device: torch.device, training: Training, wrappers: list[Wrapper]) -> None:
        self.device, self.wrappers = device, wrappers
        self.optimizers: dict[str, torch.optim.Optimizer] = {}  # a copy that overlaps with training may be dropped
        self.state: dict[str, Any] = {}
        self._training = training

    @property
    def held(self) -> list[Any]:
        return self._training.optimizers

    def capture(self, step: int) -> dict[str, Any]:
        state, self.state = self.state, {}
        return state


class Client:
    """Saves and loads the script's state dicts, and adds what DCP leaves out of an exact resume."""

    def __init__(self, link: checkpointer.Checkpointer) -> None:
        link.claim(_NAME)
        features.MODULES.require()
        _unwrap_state_errors()
        self._link = link
        self._thread = threading.current_thread()
        self._saved = SavedEntries(link.saved) if link.saved else None
        self._step = self._saved.step if self._saved else 0  # of the newest checkpoint
        self._was_asked = self._was_loaded = self._has_whole_save = False
        self._lack = ""  # what the newest checkpoint lacks for an exact resume
        self._names: set[str] | None = None  # of the last save's entries
        self._training = Training(link.report_training)
        self._loaders = Loaders(link.resizable)
        self._buckets = Buckets()
        self._generators = random_state.Generators((), ())
        self._snapshotter: Snapshotter | None = None
        self._drilled: dict[str, Any] | None = None
        self._drill = hook.DrillHook(self._step, self._digest) if hook.DRILL_VARIABLE in os.environ else None
        link.handle_signals()
        if not self._saved:
            link.report_restored()

    def latest_step(self) -> int | None:
        """The step of the newest checkpoint that this process knows of."""
        self._was_asked = True
        self._note_variables()
        return self._step or None

    def saved_entries(self) -> SavedEntries:
        """The checkpoint to resume from. Raises `StateError` if there is none, or if a save has replaced it."""
        self._was_asked = True
        if self._snapshotter:
            raise StateError("a Reader loads only the checkpoint that the process resumes from, before its first save")
        if not self._saved:
            raise StateError(NO_CHECKPOINT)
        return self._saved

    def load(self, plan: LoadPlan, planner: DefaultLoadPlanner) -> None:
        """Fill the planner's state dict, and restore what was saved beside it."""
        saved = self.saved_entries()
        own, reader = saved.own, saved.reader
        if not self._was_loaded:  # before the weights are filled, which an optimizer within backward would move
            self._buckets.reinstate(own["dcp"]["ddp"])
        self._link.identity.reinstate(own["identity"], reader.resized)
        saved.read(plan, planner, self._is_restart(saved))
        self._loaders.reinstate(own["dcp"]["loaders"], reader.resized, self._link.identity.is_same_launch)
        self._training.loaded()
        self._note_variables()
        self._generators.reinstate(own["dcp"]["generators"], reader.resized)
        if reader.inherits_draws:
            random_state.set_own_device(_device_of(planner.state_dict.values()))
            random_state.reinstate(own["random"])
        if not self._was_loaded:
            self._was_loaded = self._has_whole_save = True
            self._link.report_restored()

    def save(self, step: int, values: Mapping[str, Any], keys: Mapping[str, Keys]) -> None:
        """Take a snapshot of a flattened state dict, and halt there if the job is to move or stop."""
        self.check_thread()
        if step == 0:
            if self._training.has_changed():
                raise StateError(
                    "step 0 is the start, which is not stored, and the script has trained. Give the Writer the number "
                    "of steps that are done, such as step + 1"
                )
            return
        self._check_resumed(step, values)
        if step <= self._step:
            self._check_repeated(step, values)
            return
        try:
            self._snapshot(step, values, keys)
        except StateError as error:
            raise StateError(str(error).replace("State cannot", f"{_NAME} cannot", 1)) from None

    def wait_for_copy(self) -> None:
        """Wait for a copy from a GPU. Away from the training thread, wait until the agent has the snapshot."""
        if (snapshotter := self._snapshotter) and (snapshotter.is_copying or not self._is_training_thread()):
            snapshotter.join()

    def check_thread(self) -> None:
        """Refuse to save while training goes on, since the random state would be that of a later step."""
        if not self._is_training_thread():
            raise self.refusal(
                "a Writer must get the state dict in the thread that trains. Call dcp.save or dcp.async_save there, "
                "with no async_stager: the Writer is its own"
            )

    def refusal(self, message: str) -> StateError:
        """The error to raise. In another thread this ends the job too, since a future's error may never be read."""
        if not self._is_training_thread():
            self._link.abort(message)
        return StateError(message)

    def _note_variables(self) -> None:
        """Until training begins: note what the script's variables hold. It asks and loads last thing before that."""
        if not (self._snapshotter or self._training.has_changed()):
            variables = list(_variables())
            self._generators = random_state.Generators(variables, ())
            self._training.watch(variables)

    def _is_training_thread(self) -> bool:
        return threading.current_thread() is self._thread

    @uncollected()
    def _snapshot(self, step: int, values: Mapping[str, Any], keys: Mapping[str, Keys]) -> None:
        link, training = self._link, self._training
        self._buckets.add(training.search())
        weights = training.weights_in(values)
        self._note_lack(training.left_out(values) or self._loaders.left_out())
        state, pickled = entries.nest(values, keys)
        if self._drill:
            self._drilled = state
            self._drill.commit(step, ends_pass=False, accumulating=False)
        snapshotter = self._snapshotter or self._open(_device_of(values.values()))
        halts = link.end_step(step).halts
        self._step, self._names, self._saved = step, set(values), None
        training.mark()
        if weights.are_copies_of_nan:  # the snapshotter tests only the tensors that it can tell are weights
            link.report_divergence(f"the weights are no longer finite at step {step}")
            return
        own = {
            "parameters": [entries.path_of(keys[name]) for name in weights.names],
            "pickled": pickled,
            "lack": self._lack,
            "ddp": self._buckets.capture(),
            "loaders": self._loaders.capture(),
            "generators": self._generators.capture(),
        }
        identity, draws = link.identity.capture(), random_state.capture()
        self._contents.state = state | {
            OWN: {"step": step, "modules": {}, "identity": identity, "dcp": own, "random": draws}
        }
        snapshotter.write(snapshotter.capture(step), urgent=True, final=bool(self._lack))
        if snapshotter.declined:
            log.warning("phalanx: step %d is not saved, since the job is stopping", step)
        if halts and not self._lack:
            snapshotter.join()
            link.halt()
        link.begin_step()

    def _open(self, device: torch.device) -> Snapshotter:
        random_state.set_own_device(device)
        self._contents = _Contents(device, self._training, self._buckets.wrappers)
        self._snapshotter = self._link.open(self._contents)
        self._snapshotter.exempt_infinities(self._training.exempt)  # by the first save they may have diverged
        return self._snapshotter

    def _note_lack(self, lack: str) -> None:
        """Refuse a state dict from which a resume would be inexact, unless it may be the run's last.

        Scripts often end with the weights alone. Such a save is sealed only if the workers go on to succeed.
        """
        if lack and (self._lack or not self._has_whole_save):
            raise StateError(lack)
        self._lack, self._has_whole_save = lack, True

    def _check_resumed(self, step: int, values: Mapping[str, Any]) -> None:
        """Refuse a script that would not resume, or that has not resumed all that it saves."""
        if not self._was_asked:
            raise StateError(
                "the script saves without asking whether there is a checkpoint, so after a restart it would begin "
                f"again. Before the loop, write {_HOW_TO_LOAD}"
            )
        if not (saved := self._saved):
            return
        if not self._was_loaded:
            raise StateError(
                f"there is a checkpoint of step {saved.step}, and the script has not loaded it; write {_HOW_TO_LOAD}"
            )
        if step <= saved.step:
            return
        if lack := saved.own["dcp"]["lack"]:
            raise StateError(f"training cannot go on from the checkpoint of step {saved.step}, in which {lack}")
        if self._is_restart(saved) and (name := saved.first_unread(values)):
            raise StateError(
                f"the script saves {name}, and did not load it from the checkpoint of step {saved.step}; "
                "give dcp.load a state dict with all the entries that dcp.save gets"
            )

    def _is_restart(self, saved: SavedEntries) -> bool:
        """Whether this same script saved the checkpoint, on as many ranks."""
        return self._link.identity.is_same_launch and not saved.reader.resized

    def _check_repeated(self, step: int, values: Mapping[str, Any]) -> None:
        """Allow a second save of a step, as after a loop whose last step was saved, if it has nothing new."""
        if step < self._step:
            raise StateError(
                f"the script saves step {step} after step {self._step}. Steps must rise, so go on from latest_step()"
            )
        added = values.keys() - self._names if self._names is not None else ()
        if added or self._training.has_changed():
            raise StateError(
                f"step {step} is saved a second time, with {min(added, default='other weights')}. A step has one "
                "checkpoint, so save all in one call, or give the second Writer a greater step"
            )

    def _digest(self) -> hook.Digests:
        if self._drilled is None:  # at the exit of a process that resumed after the last save
            raise LookupError("no state dict has been saved")
        return digests.digest({name: each if _is_container(each) else [each] for name, each in self._drilled.items()})


def _variables() -> Iterator[tuple[str, object]]:
    """The variables of the script's frames, and the attributes of its own objects as `name.attribute`."""
    for frame in stack(sys._getframe()):
        if is_scripts_module(frame.f_globals.get("__name__", ""), frame.f_code.co_filename):
            for name, value in (frame.f_globals | dict(frame.f_locals)).items():
                yield name, value
                if is_scripts_code(type(value)):
                    yield from ((f"{name}.{key}", each) for key, each in getattr(value, "__dict__", {}).items())


def _is_container(value: object) -> bool:
    return isinstance(value, dict | torch.Tensor)


def _device_of(values: Iterable[object]) -> torch.device:
    """The accelerator that this rank trains on, as far as can be told, or else the CPU."""
    devices = (each.device for each in values if isinstance(each, torch.Tensor) and not (each.is_cpu or each.is_meta))
    return next(devices, torch.device("cuda" if torch.cuda.is_initialized() else "cpu"))


def _unwrap_state_errors() -> None:
    """Have a `StateError` that DCP has wrapped in its own exception end the job as any other does."""
    previous = sys.excepthook

    def unwrap(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        causes = error.failures.values() if isinstance(error, CheckpointException) else ()
        error = next((cause for cause, _ in causes if isinstance(cause, StateError)), error)
        previous(type(error), error, trace)

    sys.excepthook = unwrap
