"""Loaders that are not under `state.batches`: a script resumes their passes exactly, or is refused."""

import contextlib
import functools
import inspect
import logging
import os
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader

from phalanx_train.errors import StateError
from phalanx_train.worker import loader_draws as draws
from phalanx_train.worker import loader_kinds as kinds
from phalanx_train.worker.exemptions import is_untracked
from phalanx_train.worker.loader_passes import Origin, Pass, Place, Replay, Seeker, running

log = logging.getLogger(__name__)

_HEADERS = "`for epoch in state.epochs(n):` and `for batch in state.batches(loader):`"
_exempt: weakref.WeakSet[Any] = weakref.WeakSet()


def exempt(loader: object) -> None:
    """Leave the loader alone from now on: `state.batches` keeps its position."""
    if isinstance(loader, DataLoader):
        _exempt.update((loader, kinds.base(loader)))


@dataclass
class _Use:
    """How the script has used one pass. Steps are counted from this process's start."""

    key: str
    made: int  # the step in which it was made; -1 if before the State
    lasts: bool  # it is known to be used in more steps than one
    fetched: int | None = None  # the last step in which it gave a batch
    fed: int | None = None  # the last in which it did so with gradients on
    trains: bool = False  # it, or an earlier pass of its loader, has fed two steps running
    judged: bool = False
    given: int = 0  # batches, with those that the script has skipped


@dataclass
class _Awaited:
    """A pass that was under way in the checkpoint, and that the resumed script has yet to go on with."""

    key: str
    place: Place
    trains: bool
    lasts: bool
    taker: Callable[[], Pass | None] = lambda: None
    replay: Replay | None = None
    epoch: int | None = None  # the one that the resumed script has set for it


class Iterators:
    """Watches every pass that the script makes, and is the part of a checkpoint that says where each stood.

    Args:
        objects: what the State holds.
        skips: whether the script skips into its data by `state.step`.
        rewind: notes the State's objects and the global generators, and returns what puts them back.
        checks: false under a framework that resumes its own loader; nothing is then refused or noticed.
    """

    def __init__(
        self,
        objects: Mapping[str, object],
        skips: Callable[[], bool] = lambda: True,
        rewind: Callable[[], Callable[[], None]] | None = None,
        checks: bool = True,
    ) -> None:
        self._objects, self._skips, self._rewind, self._checks = objects, skips, rewind, checks
        self._step = 0
        self._passes: weakref.WeakKeyDictionary[Pass, _Use] = weakref.WeakKeyDictionary()
        self._fed: list[weakref.ref[Pass]] = []  # in this step
        self._last_fed: list[weakref.ref[Pass]] = []
        self._training: dict[str, str] = {}  # by key, the names of the loaders that steps are found to train on
        self._lasting: dict[str, bool] = {}  # by key: whether the last pass was used in more steps than one
        self._endless: set[str] = set()  # the keys of streams whose batches follow from the global generators
        self._running_on: set[str] = set()  # the keys of which a pass has fed two steps running
        self._marks: dict[str, str] = {}  # by key, the state of the loader's keepers a step ago
        self._given: dict[str, int] = {}  # by key, the batches of this step
        self._strides: dict[str, int] = {}  # by key, the most batches that a step has taken
        self._awaited: list[_Awaited] = []
        # Until a resumed script's first commit: what the checkpoint had, and by key the last pass begun.
        self._resumed: list[_Awaited] = []
        self._resets: list[tuple[str, Callable[[], None]]] = []
        self._generators: list[Any] | None = None
        self._seed = 0
        self._begun: dict[str, tuple[weakref.ref[Pass], _Use]] = {}
        self._idle: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()  # whether it had its workers
        self._unused: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()
        self._collators: dict[str, draws.WatchedCollator] = {}
        self._undo: Callable[[], None] | None = None
        self._resizable = self._noticed = False
        loaders, iterators = kinds.existing()
        self._loaders = weakref.WeakKeyDictionary(dict.fromkeys(loaders))  # a set that keeps its order
        self._primed = {self._key(each): kinds.primed_iterator(each) for each in loaders}  # a restore drops them
        for iterator in iterators:
            kinds.adopt(iterator, loaders, self._adopt)
        kinds.intercept(self._on_iter, self._on_make, _on_index)

    @property
    def left(self) -> int | None:
        """The batches left in the pass of the training loader that fed this step; the least, if several did."""
        passes = [each for reference in self._fed or self._last_fed if (each := reference()) is not None]
        lefts = (0 if each.ended else each.left for each in passes if self._trains(self._passes[each]))
        return min((left for left in lefts if left is not None), default=None)

    def refuse_resizing(self) -> None:
        """Refuse, in the first steps, the loaders that a resized resume would refuse."""
        self._resizable = True

    def commit(self) -> None:
        if self._step == 0:
            self._check_resume()
        else:  # the first step's batches include those that the script skips
            for key, given in self._given.items():
                self._strides[key] = max(self._strides.get(key, 0), given)
        self._given.clear()
        for reference in self._fed:
            if (fed := reference()) is not None and not (use := self._passes[fed]).judged and self._checks:
                self._judge(fed, use)
        if self._collators and not self._noticed:
            self._notice()
        self._last_fed, self._fed = self._fed, []
        self._step += 1

    def capture(self) -> dict[str, Any]:
        passes = [(each.key, each.place, each.trains, each.lasts) for each in self._awaited]
        spent = {}
        for each, use in list(self._passes.items()):
            if each.ended or each.replay or each.loader in _exempt or (use.made < 0 and use.fetched is None):
                continue
            if each.left == 0 and self._trains(use) and not self._is_stateful(each.loader):
                spent[each.loader] = each.origin.ordered
            elif use.lasts or self._trains(use) or use.made <= 0:
                passes.append((use.key, each.place(self._seeker(each, use)), self._trains(use), use.lasts))
        loaders = [
            (
                self._key(each, exact=True),
                draws.states([*kinds.data_generators(each), *kinds.generators(each)]),
                self._idle.get(kinds.base(each), each.persistent_workers and kinds.has_iterator(each)),
                vars(each).get("iteration", 0) + (each in spent),
                spent.get(each),
            )
            for each in list(self._loaders)
            if each not in _exempt
        ]
        return {
            "passes": [
                (key, vars(place) | {"origin": dict(vars(place.origin))}, *rest) for key, place, *rest in passes
            ],
            "loaders": loaders,
            "training": dict(self._training),
            "lasting": dict(self._lasting),
            "endless": set(self._endless),
            "strides": dict(self._strides),
        }

    def reinstate(self, saved: Any, resized: bool) -> None:
        if isinstance(saved, list):
            saved = self._from_notes(saved)
        self._training, self._lasting, self._endless = dict(saved["training"]), dict(saved["lasting"]), saved["endless"]
        awaited = [
            _Awaited(key, Place(**place | {"origin": Origin(**place["origin"])}), trains, lasts)
            for key, place, trains, lasts in saved["passes"]
        ]
        if resized:
            self._check_resize(awaited)
            return
        self._awaited, self._strides = awaited, saved["strides"]
        self._resumed = [each for each in awaited if each.trains]
        loaders = [each for each in self._loaders if each not in _exempt]
        for key, states, had_workers, iteration, spent in saved["loaders"]:
            if (loader := next((each for each in loaders if self._key(each, exact=True) == key), None)) is None:
                continue
            loaders.remove(loader)
            generators = [*kinds.data_generators(loader), *kinds.generators(loader)]
            if spent and kinds.generators(loader) and not kinds.is_stream(loader):
                with draws.kept([]):  # a sampler draws at its end, which the original went on to
                    draws.reinstate(generators, spent)
                    kinds.exhaust_sampler(loader)
                states = states[: len(kinds.data_generators(loader))]
            draws.set_states(generators, states)
            arguments = loader, draws.states(generators), had_workers, iteration, kinds.loaded(loader)
            self._resets.append((self._key(loader), functools.partial(self._set_back, *arguments)))

    def restored(self) -> None:
        """Called once the whole restore is done."""
        for _, reset in self._resets:
            reset()
        early = {each.key for each in self._resumed if each.place.origin.early}
        for loader in self._loaders:
            if self._key(loader) in early:
                kinds.prime(loader, self._primed[self._key(loader)])
        self._generators, self._seed = draws.capture([]), torch.initial_seed()
        if self._rewind and self._resumed:
            self._undo = self._rewind()

    def _set_back(self, loader: Any, states: list[Any], had_workers: bool, iteration: int, state: Any) -> None:
        """Make the loader what it was in the checkpoint."""
        draws.set_states([*kinds.data_generators(loader), *kinds.generators(loader)], states)
        self._idle[kinds.base(loader)] = had_workers
        if state and not kinds.loaded(loader):
            loader.load_state_dict(state)
        if kinds.lead(loader):
            loader.iteration = iteration
            if state:
                loader.dl_state_dict = state  # what its `state_dict` returns until it has given a batch

    def _from_notes(self, notes: list[tuple[str, torch.Tensor | None, bool]]) -> dict[str, Any]:
        """What version 0.2.0 saved: for each loader a label, its generator, and whether a pass was under way."""
        passes: list[tuple[Any, ...]] = []
        loaders, training = [], {}
        for label, state, under_way in notes:
            for each in self._loaders:
                if label == (
                    self._name(each) or f"{type(each.dataset).__qualname__}/{each.batch_size}/{each.num_workers}"
                ):
                    states = [state] if state is not None and kinds.generators(each) == [each.generator] else []
                    if under_way:
                        place = Place(seeker="loader" if self._is_stateful(each) else "data", ordering=states)
                        passes.append((self._key(each), vars(place) | {"origin": {}}, True, True))
                    else:
                        data = draws.states(kinds.data_generators(each))
                        loaders.append((self._key(each, exact=True), data + states, True, 0, None))
                    break
        if self._skips():
            training = {self._key(each): self._describe(each) for each in self._loaders}
        return {
            "passes": passes,
            "loaders": loaders,
            "training": training,
            "lasting": {},
            "endless": set(),
            "strides": {},
        }

    def _on_iter(self, loader: Any, make: Callable[[], Any]) -> Any:
        if (current := running.current) is not None:  # accelerate's inner loader, or one that a data set reads
            return self._open(current, make) if kinds.base(current.loader) is loader else make()
        if loader in _exempt:
            return make()
        begun = self._watch(loader, self._step)
        self._resume(begun)
        if begun.lead:  # a generator, which makes the inner loader's iterator when it is first asked
            begun.inner = make()
        else:
            running.current = begun
            try:
                begun.inner = self._open(begun, make)
            finally:
                running.current = None
        begun.fetch = begun.inner.__next__
        return begun

    def _open(self, begun: Pass, make: Callable[[], Any]) -> Any:
        loader = kinds.base(begun.loader)
        unused = self._unused.pop(loader, None)
        if unused is not None and kinds.is_primed(loader):
            loader.load_state_dict(unused)
        had_workers = self._idle.pop(loader, None)
        if had_workers is not None and not begun.replay and (had_workers or kinds.loaded(loader)):
            # The original began this pass with a loader that had been used.
            with draws.kept(begun.generators), kinds.replaced(running, "current", None):
                kinds.use_up(loader, keep=had_workers)
            self._unused.pop(loader, None)
        iterator = begun.open(make)
        kinds.disown(iterator)
        return iterator

    def _on_make(self, loader: Any, make: Callable[[], Any]) -> Any:
        if loader in _exempt:
            return make()
        with contextlib.ExitStack() as stack:
            if running.current is None and self._is_stateful(loader):
                # Asked for its state, it makes an iterator, which a run without snapshots would not have.
                stack.enter_context(draws.kept(kinds.generators(loader)))
                self._unused[loader] = kinds.loaded(loader) or {}
            if self._checks and loader.num_workers and not self._noticed and self._loses_draws(loader):
                collator = draws.WatchedCollator(loader.collate_fn)
                collator.drew = self._collators.setdefault(self._key(loader), collator).drew
                stack.enter_context(kinds.replaced(loader, "collate_fn", collator))
            return make()

    def _adopt(self, loader: Any, fetch: Callable[[], Any], taken: int) -> Pass:
        adopted = self._watch(loader, -1, taken)
        adopted.fetch, adopted.on_first = fetch, self._resume
        return adopted

    def _watch(self, loader: Any, step: int, taken: int = 0) -> Pass:
        begun, key = Pass(loader, self._on_batch, taken), self._key(loader)
        frame = inspect.currentframe()
        while frame and frame.f_globals.get("__package__") == __package__:
            frame = frame.f_back
        cycles = frame is not None and bool(frame.f_code.co_flags & inspect.CO_GENERATOR)
        self._passes[begun] = _Use(key, step, self._lasting.get(key, False) or cycles)
        if step >= 0:
            self._loaders[loader] = None
        return begun

    def _on_batch(self, giving: Pass) -> None:
        use, step = self._passes[giving], self._step
        use.given += 1
        self._given[use.key] = self._given.get(use.key, 0) + 1
        if use.fetched == step:
            return
        if use.fetched is not None:
            use.lasts = self._lasting[use.key] = True
        elif use.made < step:
            use.lasts = True
        use.fetched = step
        if torch.is_grad_enabled() and giving.loader not in _exempt:
            if use.fed == step - 1:
                self._running_on.add(use.key)
            use.fed, use.trains = step, use.key in self._running_on
            self._fed.append(weakref.ref(giving))

    def _resume(self, begun: Pass) -> None:
        """If the checkpoint has a pass of this loader under way, this is that pass."""
        use = self._passes[begun]
        if self._generators and use.key in self._training.keys() & self._strides and torch.is_grad_enabled():
            self._forget_false_start(use.key)
            self._begun[use.key] = weakref.ref(begun), use
        for awaited in self._awaited:
            if awaited.key == use.key and awaited.taker() is None and (torch.is_grad_enabled() or not awaited.trains):
                epoch, saved = kinds.epoch(begun.loader), awaited.place.origin.epoch
                if epoch is not None and saved is not None and epoch > saved:  # the script has done with that pass
                    self._awaited = [each for each in self._awaited if each is not awaited]
                    return
                awaited.taker, use.lasts = weakref.ref(begun), awaited.lasts
                awaited.epoch = None if begun.lead else epoch  # accelerate counts its passes, and is told the count
                awaited.replay = Replay(awaited.place, functools.partial(self._arrive, awaited))
                awaited.replay.attach(begun)
                return

    def _forget_false_start(self, key: str) -> None:
        """If the resumed script has only looked at a batch of the loader, or skipped a whole pass, take that back."""
        if key not in self._begun or self._generators is None:
            return
        reference, use = self._begun[key]
        if (last := reference()) is not None and not last.ended:
            return
        awaited = next((each for each in self._resumed if each.key == key), None)
        repeats = (awaited.replay.repeats or 0) if awaited and awaited.replay else 0
        if use.given - repeats < self._strides[key] and not use.given == 1 <= repeats:
            return  # its batches were too few for a step, which goes on in this pass
        if awaited or torch.initial_seed() == self._seed:  # or else the script has seeded this pass
            draws.reinstate([], self._generators)
        for each, reset in self._resets:
            if each == key:
                reset()
        if awaited:
            awaited.taker, awaited.replay = lambda: None, None
            self._awaited = [awaited, *(each for each in self._awaited if each is not awaited)]

    def _arrive(self, awaited: _Awaited) -> None:
        if awaited.trains and self._undo:
            undo, self._undo = self._undo, None
            undo()
        if running.current is not None:  # it is being asked for a batch
            self._awaited = [each for each in self._awaited if each is not awaited]

    def _check_resume(self) -> None:
        """At the first commit of a resumed script."""
        for awaited in self._resumed if self._checks else ():
            if (taker := awaited.taker()) is None or _may_be_lost(taker.loader):
                continue
            if awaited.epoch is not None and awaited.epoch < (awaited.place.origin.epoch or 0):
                raise StateError(
                    f"{self._describe(taker.loader)} was in epoch {awaited.place.origin.epoch} at the checkpoint, but "
                    f"the resumed script has set epoch {awaited.epoch}. The checkpoint is kept. "
                    f"Write the loops as {_HEADERS}"
                )
            if taker.replay and taker.replay.fetched:
                raise StateError(
                    f"{self._describe(taker.loader)} was {awaited.place.position} batches into its pass at the "
                    f"checkpoint, but the resumed script has trained on batch {taker.replay.fetched} again. "
                    f"The checkpoint is kept. Write the loops as {_HEADERS}"
                )
        self._awaited = [each for each in self._awaited if each.taker() is not None or (each.lasts and not each.trains)]
        self._undo = self._generators = None
        self._resumed, self._resets, self._begun, self._primed = [], [], {}, {}

    def _check_resize(self, awaited: list[_Awaited]) -> None:
        names = {self._key(each): self._describe(each) for each in self._loaders} | self._training
        keys = [each.key for each in awaited if each.trains] + (list(self._training) if self._skips() else [])
        spared = self._endless | {self._key(each) for each in self._loaders if _may_be_lost(each)}
        for key in keys:
            if self._checks and key not in spared:
                raise StateError(
                    f"the job cannot resume at another world size, since {names.get(key, 'its DataLoader')} was not "
                    "under state.batches: its place is in another split of the data. Resume at the size that saved "
                    f"the checkpoint. A job that may be resized needs the loops {_HEADERS}"
                )

    def _judge(self, fed: Pass, use: _Use) -> None:
        """Refuse a pass that a resumed script would not go on with."""
        loader = fed.loader
        if not use.trains or ((fed.ended or fed.left == 0) and use.key not in self._training):
            self._marks[use.key] = self._mark(loader)
            return
        use.judged = True
        if _may_be_lost(loader) or loader in _exempt:
            return
        name, stateful = self._describe(loader), self._is_stateful(loader)
        if stateful and use.made < 0:
            raise StateError(f"an iterator of {name} was made before State, which cannot move it; make it after State")
        judged_before = use.key in self._training and use.key not in self._endless
        if not (judged_before or stateful or self._is_kept(fed, use)):
            if not self._skips() and use.key not in self._endless and _is_endless(fed):
                self._endless.add(use.key)
            if use.key not in self._endless and not self._skips():
                raise StateError(
                    f"{name} would begin its pass again after a resume. Write the loops as {_HEADERS}, "
                    "or call phalanx.untracked(loader) if its place may be lost"
                )
        self._training[use.key] = name
        if self._resizable and use.key not in self._endless:
            raise StateError(
                f"the job may be resized, which changes the split of {name}. Write the loops as {_HEADERS}, "
                "or give --nnodes one number"
            )

    def _notice(self) -> None:
        for key, collator in self._collators.items():
            if collator.drew.value and key in self._training:
                self._noticed = True
                if os.environ.get("RANK", "0") == "0":
                    log.warning(
                        "phalanx: the workers of %s draw random numbers, which will differ after a resume; "
                        "under state.batches(loader) they are the same",
                        self._training[key],
                    )
                return

    def _loses_draws(self, loader: Any) -> bool:
        """Whether its workers would not repeat their draws: only new ones that fetch the whole pass again do."""
        prepared = running.current is not None and running.current.lead > 0
        return bool(loader.persistent_workers or prepared or self._keepers(loader))

    def _trains(self, use: _Use) -> bool:
        """Whether it is a pass of a training loader; at the first step, whether it may be."""
        likely = use.key in self._training or (not self._training and (use.made <= 0 or use.lasts))
        return use.trains or (use.fed is not None and likely)

    def _seeker(self, under_way: Pass, use: _Use) -> Seeker:
        loader = under_way.loader
        keepers = self._keepers(loader)
        if self._is_stateful(loader):
            return "phalanx" if under_way.origin.early else "loader"
        if _may_be_lost(loader) or use.key in self._endless:
            return "data"
        if self._trains(use) and (self._skips() or not self._checks):
            return "script"
        if keepers:
            parts = set(map(id, (loader.dataset, *kinds.samplers(loader))))
            return "script" if parts.isdisjoint(map(id, keepers)) else "data"
        return "phalanx" if self._checks else "data"

    def _keepers(self, loader: Any) -> list[Any]:
        """The State's objects that are, or hold, the loader, its data set or a sampler of it."""
        parts = set(map(id, (loader, kinds.base(loader), loader.dataset, *kinds.samplers(loader))))

        def keeps(each: object) -> bool:
            if isinstance(each, DataLoader):
                return kinds.base(each) is kinds.base(loader)
            return not parts.isdisjoint(map(id, (each, *getattr(each, "__dict__", {}).values())))

        candidates = (each for each in self._objects.values() if not isinstance(each, torch.nn.Module | torch.Tensor))
        return [each for each in candidates if hasattr(each, "state_dict") and keeps(each)]

    def _is_stateful(self, loader: Any) -> bool:
        parts = set(map(id, (loader.dataset, *kinds.samplers(loader))))
        return hasattr(kinds.base(loader), "state_dict") and any(
            id(each) not in parts for each in self._keepers(loader)
        )

    def _mark(self, loader: Any) -> str:
        keepers = [] if self._is_stateful(loader) else self._keepers(loader)
        return draws.fingerprint([each.state_dict() for each in keepers])

    def _is_kept(self, fed: Pass, use: _Use) -> bool:
        """Whether something in the State has followed the pass through this step, and has not run ahead of it."""
        if self._marks.get(use.key) == self._mark(fed.loader) or not self._keepers(fed.loader):
            return False
        samplers = set(map(id, kinds.samplers(fed.loader)))
        counts_requests = any(id(each) in samplers and hasattr(each, "yielded") for each in self._keepers(fed.loader))
        return not (counts_requests and (fed.lead or fed.loader.num_workers))

    def _name(self, loader: Any) -> str | None:
        loaders = ((name, each) for name, each in self._objects.items() if isinstance(each, DataLoader))
        return next((name for name, each in loaders if kinds.base(each) is kinds.base(loader)), None)

    def _key(self, loader: Any, exact: bool = False) -> str:
        """What tells the loader from others in a resumed script. Unless `exact`, a copy that skips has the same."""
        parts = [type(loader.dataset).__qualname__, kinds.length(loader.dataset), loader.num_workers]
        if exact:
            parts += [type(each).__qualname__ for each in kinds.samplers(loader)]
        return self._name(loader) or "/".join(map(str, parts))

    def _describe(self, loader: Any) -> str:
        size = kinds.length(loader.dataset)
        samples = "" if size is None else f" of {size} samples"
        name = self._name(loader)
        return f"the DataLoader {name!r}" if name else f"the DataLoader over a {type(loader.dataset).__name__}{samples}"


def _on_index(iterator: Any, draw: Callable[[], Any]) -> Any:
    current = running.current
    return current.index(draw) if current is not None and kinds.data_of(iterator) is current.loader.dataset else draw()


def _may_be_lost(loader: Any) -> bool:
    return is_untracked(loader) or is_untracked(loader.dataset)


def _is_endless(fed: Pass) -> bool:
    """Whether the next batch follows from the global generators alone. If not, the pass has lost a batch."""
    loader = fed.loader
    if not kinds.is_stream(loader) or loader.num_workers or fed.lead or fed.length is not None:
        return False
    found = []
    with draws.kept(fed.generators), contextlib.suppress(StopIteration):
        before = draws.capture([])
        for fetch in (fed.fetch, kinds.fresh_iterator(loader).__next__):
            draws.reinstate([], before)
            found.append(draws.fingerprint([fetch(), draws.capture([])]))
    return len(found) == 2 and found[0] == found[1]
