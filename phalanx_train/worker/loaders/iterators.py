"""Watches the passes over loaders that are not under `state.batches`, and saves and restores their positions."""

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any

import torch

from phalanx_train.compat import dataloaders, features
from phalanx_train.errors import StateError
from phalanx_train.worker import resets
from phalanx_train.worker.contents import rng
from phalanx_train.worker.loaders import frames, kinds, sampler_state
from phalanx_train.worker.loaders.carried_state import CarriedState
from phalanx_train.worker.loaders.passes import (
    LoaderPass,
    PassPosition,
    PassStart,
    PassUsage,
    Seeker,
    is_beside_another,
    running,
)
from phalanx_train.worker.loaders.refusals import LoaderChecks
from phalanx_train.worker.loaders.registry import LoaderRegistry, LoaderUsage, exempt, exempted, may_be_lost
from phalanx_train.worker.loaders.resumption import LoaderState, PendingPass, Resumption

_BATCHES = "phalanx_train.worker.batches."  # a frame of these modules on the stack means `state.batches` is reading


class Iterators:
    """Intercepts `iter(loader)` to watch every pass, and is the part of a checkpoint that has their positions.

    `Resumption` matches a resumed script's passes with the saved ones, and `LoaderChecks` refuses those that cannot be
    resumed exactly.

    Args:
        objects: what the State holds.
        skips: whether the script skips into its data by `state.step`.
        rewind: copies the State's objects and the global generators, and returns a function that restores them.
        checks: false under a framework that resumes its own loader; there is then no refusal or warning.
    """

    def __init__(
        self,
        objects: Mapping[str, object],
        skips: Callable[[], bool],
        rewind: Callable[[], Callable[[], None]] | None,
        checks: bool,
    ) -> None:
        self._skips, self._rewind, self._is_checked = skips, rewind, checks
        loaders, iterators = dataloaders.existing()
        self._registry = LoaderRegistry(objects, loaders)
        self._resumption = Resumption(self._registry)
        self._script = frames.ScriptFrames()
        self._carried = CarriedState(self._registry, self._script)
        self._cycled: dict[object, LoaderPass] = {}  # by site; kept after they end, as `cycle` keeps their batches
        self._sites: dict[object, bool] = {}  # whether the passes that are made there are cycled
        self._new_passes: list[weakref.ref[LoaderPass]] = []  # the passes that gave their first batch in this step
        self._step = 0  # counted from this process's start
        self._passes: weakref.WeakKeyDictionary[LoaderPass, PassUsage] = weakref.WeakKeyDictionary()
        self._usages: dict[str, LoaderUsage] = {}  # by key
        self._given: dict[str, int] = {}  # by key, the batches of this step
        self._fed: list[weakref.ref[LoaderPass]] = []  # the passes that gave this step a batch with gradients on
        self._last_fed: list[weakref.ref[LoaderPass]] = []
        self._unused: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()
        self._collators: dict[str, rng.WatchedCollator] = {}
        self._checks = LoaderChecks(self._registry, self._carried, self._usages, self._passes, skips)
        for iterator in iterators:
            dataloaders.adopt(iterator, loaders, self._adopt)
        dataloaders.intercept(self._on_iter, self._on_make, _on_index)

    @property
    def left(self) -> int | None:
        """The batches left in the pass of the training loader that fed this step; the least, if several did."""
        passes = [each for reference in self._fed or self._last_fed if (each := reference()) is not None]
        lefts = (0 if each.ended else each.left for each in passes if self._trains(self._passes[each]))
        return min((left for left in lefts if left is not None), default=None)

    def close(self) -> None:
        """Stop watching loaders."""
        dataloaders.release()

    def refuse_resizing(self) -> None:
        """Refuse, in the first steps, the loaders that a resized resume would refuse."""
        self._checks.resizable = True

    def commit(self) -> None:
        """End a step: check the passes that gave it batches, and at the first step check the resume."""
        if self._step == 0:
            if self._is_checked:
                self._resumption.check()
            self._resumption.end()
            self._carried.commit()
        else:  # the first step's batches include those that the script skips
            for key, given in self._given.items():
                self._usages[key].stride = max(self._usages[key].stride, given)
        self._given.clear()
        while self._new_passes:
            if (new := self._new_passes.pop()()) is not None and self._is_checked:
                self._look_for_cycle(new, self._passes[new])
        for reference in self._fed if self._is_checked else ():
            if (fed := reference()) is not None and not (use := self._passes[fed]).judged:
                self._checks.check_pass(fed, use)
        if self._collators and not self._checks.has_warned:
            self._checks.warn_of_worker_draws(self._collators)
        self._last_fed, self._fed = self._fed, []
        self._step += 1

    def capture(self) -> dict[str, Any]:
        """The positions of the passes under way, and the loaders' states, as a checkpoint stores them."""
        passes, spent, unfinished = list(self._resumption.pending), {}, []
        for each, use in list(self._passes.items()):
            if each.loader in exempted or (use.made < 0 and use.fetched is None):
                continue
            trains = self._trains(use)
            is_stored = use.cycled and (not use.in_loop or is_beside_another(use, self._passes))
            if each.replay:
                if is_stored or not use.cycled:
                    unfinished.append((each, use))
                else:
                    passes = [one for one in passes if one.resumed_as() is not each]
                continue
            if is_stored and (each.ended or each.left == 0):
                passes.append(PendingPass(use.key, self._place(each, use, "script"), trains=False, lasts=True))
            elif each.ended or (use.cycled and trains and not is_stored):
                continue
            elif trains and each.left == 0 and not self._registry.saves(each.loader):
                spent[each.loader] = each.origin.ordered
            elif trains or use.lasts or use.made <= 0:
                passes.append(PendingPass(use.key, self._place(each, use, self._seeker(each, use)), trains, use.lasts))
            else:
                continue
            unfinished.append((each, use))
        loader_states = [
            LoaderState(
                self._registry.key(each, exact=True),
                rng.states([*kinds.data_generators(each), *kinds.generators(each)]),
                self._resumption.has_workers.get(
                    dataloaders.base(each), each.persistent_workers and dataloaders.has_iterator(each)
                ),
                kinds.iteration(each) + (1 if each in spent else 0),
                spent.get(each),
            )
            for each in self._registry.loaders()
        ]
        return {
            "passes": [
                (each.key, vars(each.place) | {"origin": dict(vars(each.place.origin))}, each.trains, each.lasts)
                for each in passes
            ],
            "loaders": [vars(each) for each in loader_states],
            "carried": self._carried.capture(unfinished),
            "habits": {key: dict(vars(usage)) for key, usage in self._usages.items()},
        }

    def reinstate(self, saved: Any, resized: bool) -> None:
        """Take up what `capture()` saved. If `resized`, the positions are dropped, or the resume is refused."""
        if isinstance(saved, list):
            pending, loader_states = self._read_old_format(saved)
        else:
            self._usages |= {key: LoaderUsage(**usage) for key, usage in saved["habits"].items()}
            if not resized:
                self._carried.reinstate(saved.get("carried", []))
            loader_states = [LoaderState(**each) for each in saved["loaders"]]
            pending = [
                PendingPass(key, PassPosition(**place | {"origin": PassStart(**place["origin"])}), trains, lasts)
                for key, place, trains, lasts in saved["passes"]
            ]
        if not resized:
            strides = {key: usage.stride for key, usage in self._usages.items() if usage.trains and usage.stride}
            self._resumption.expect(pending, loader_states, strides)
        elif self._is_checked:
            self._checks.check_resize({each.key for each in pending if each.trains})

    def restored(self) -> None:
        """Restore the loaders' generators and states. It is called after all the State's objects are restored."""
        self._carried.restored()
        self._resumption.begin(self._rewind)

    def _read_old_format(
        self, notes: list[tuple[str, torch.Tensor | None, bool]]
    ) -> tuple[list[PendingPass], list[LoaderState]]:
        """Read what version 0.2.0 saved: for each loader a label, its generator, and whether a pass was under way."""
        registry, pending, loader_states = self._registry, [], []
        labelled = {
            registry.name(each) or f"{type(each.dataset).__qualname__}/{each.batch_size}/{each.num_workers}": each
            for each in registry.loaders()
        }
        for label, state, under_way in notes:
            if (loader := labelled.get(label)) is None:
                continue
            key = registry.key(loader)
            self._usages[key] = LoaderUsage(registry.describe(loader))
            states = [state] if state is not None and kinds.generators(loader) == [loader.generator] else []
            if under_way:
                place = PassPosition(seeker="loader" if registry.saves(loader) else "data", ordering=states)
                pending.append(PendingPass(key, place, trains=True, lasts=True))
            else:
                loader_states.append(
                    LoaderState(registry.key(loader, True), rng.states(kinds.data_generators(loader)) + states, True)
                )
        if self._skips():  # that version saved no pass that was at its end
            self._usages |= {
                registry.key(each): LoaderUsage(registry.describe(each), trains=True) for each in labelled.values()
            }
        return pending, loader_states

    def _on_iter(self, loader: Any, make: Callable[[], Any]) -> Any:
        """The hook for `iter(loader)`: wrap the iterator in a `LoaderPass`."""
        if (current := running.current) is not None:  # accelerate's inner loader, or one that a data set reads
            return self._open(current, make) if dataloaders.base(current.loader) is loader else make()
        if _is_exempt(loader):
            return make()
        if missing := features.LOADERS.missing:
            if may_be_lost(loader):
                return make()
            raise StateError(str(missing))
        self._registry.add(loader)
        begun = self._watch(loader, self._step)
        self._offer(begun)
        if begun.lookahead:  # a generator, which makes the inner loader's iterator when it is first asked
            begun.inner = make()
        else:
            with kinds.replaced(running, "current", begun):
                begun.inner = self._open(begun, make)
        begun.fetch = begun.inner.__next__
        return begun

    def _open(self, begun: LoaderPass, make: Callable[[], Any]) -> Any:
        loader = dataloaders.base(begun.loader)
        unused = self._unused.pop(loader, None)
        if unused is not None and dataloaders.is_primed(loader):
            loader.load_state_dict(unused)
        had_workers = self._resumption.has_workers.pop(loader, None)
        if had_workers is not None and not begun.replay and (had_workers or kinds.loaded(loader)):
            # The original run began this pass with a loader that had been used.
            with (
                rng.kept(begun.generators),
                kinds.replaced(running, "current", None),
                sampler_state.unchanged(kinds.holders(loader)),
            ):
                dataloaders.make_unread_iterator(loader, keep=had_workers)
            self._unused.pop(loader, None)
        iterator = begun.open(make)
        dataloaders.disown(iterator)
        return iterator

    def _on_make(self, loader: Any, make: Callable[[], Any]) -> Any:
        """The hook for the making of a loader's iterator, which starts its workers."""
        if loader in exempted:
            return make()
        with contextlib.ExitStack() as stack:
            if running.current is None and self._registry.saves(loader):
                # Asked for its state, it makes an iterator, which a run without snapshots would not have.
                stack.enter_context(rng.kept(kinds.generators(loader)))
                stack.enter_context(sampler_state.unchanged(kinds.holders(loader)))
                self._unused[loader] = kinds.loaded(loader) or {}
            if self._is_checked and loader.num_workers:
                collator = rng.WatchedCollator(loader.collate_fn)
                collator.drew = self._collators.setdefault(self._registry.key(loader), collator).drew
                stack.enter_context(kinds.replaced(loader, "collate_fn", collator))
            return make()

    def _adopt(self, loader: Any, fetch: Callable[[], Any], taken: int) -> LoaderPass:
        """Watch an iterator that was made before the State, and has yielded `taken` batches."""
        adopted = self._watch(loader, -1, taken)
        adopted.fetch, adopted.on_first = fetch, self._offer
        return adopted

    def _watch(self, loader: Any, step: int, taken: int = 0) -> LoaderPass:
        begun, key = LoaderPass(loader, self._on_batch, taken), self._registry.key(loader)
        usage = self._usages.setdefault(key, LoaderUsage(self._registry.describe(loader)))
        caller = frames.callers()[0]
        in_generator = bool(caller.f_code.co_flags & inspect.CO_GENERATOR)
        site = (key, caller.f_code, caller.f_lasti) if step >= 0 else object()
        self._passes[begun] = PassUsage(
            key, step, usage.lasts or in_generator, site, step >= 0 and self._script.in_loop()
        )
        self._cycled.pop(site, None)
        begun.at_end(functools.partial(self._on_end, weakref.ref(begun)))
        return begun

    def _on_end(self, reference: Callable[[], LoaderPass | None], whole: bool) -> None:
        if whole and (ended := reference()) is not None and ended.position:
            use = self._passes[ended]
            self._usages[use.key].usual = ended.position
            if use.cycled:
                self._cycled[use.site] = ended

    def _offer(self, begun: LoaderPass) -> None:
        """Restore the state of a new pass's samplers and generators, and resume it if the checkpoint has it."""
        use = self._passes[begun]
        if self._resumption.follows_false_start(begun, use):
            self._carried.undo_passes(use.key)
        if self._is_checked and not may_be_lost(begun.loader):
            self._carried.begin(begun, use, lambda: self._resumption.offer(begun, use))
        else:
            self._resumption.offer(begun, use)

    def _look_for_cycle(self, begun: LoaderPass, use: PassUsage) -> None:
        if use.cycled is None and not begun.ended:
            if use.site not in self._sites:
                self._sites[use.site] = kinds.is_cycled(begun)
            use.cycled = self._sites[use.site]

    def _place(self, under_way: LoaderPass, use: PassUsage, seeker: Seeker) -> PassPosition:
        drew = use.key in self._collators and bool(self._collators[use.key].drew.value)
        place = under_way.place(seeker, drew)
        place.usual, place.cycled, place.ended = self._usages[use.key].usual, bool(use.cycled), under_way.ended
        return place

    def _on_batch(self, giving: LoaderPass) -> None:
        use, step = self._passes[giving], self._step
        use.given += 1
        if use.given == 1:
            self._new_passes.append(weakref.ref(giving))
        if giving.draws_differ:
            giving.draws_differ = False
            if self._is_checked and not self._usages[use.key].endless:
                self._checks.warn_once(
                    f"{self._usages[use.key].name} draws random numbers, which may differ after this resume"
                )
        self._given[use.key] = self._given.get(use.key, 0) + 1
        if use.fetched == step or (_is_exempt(giving.loader) if use.fetched is None else giving.loader in exempted):
            return
        usage = self._usages[use.key]
        usage.lasts |= use.fetched is not None
        use.lasts |= use.made < step
        use.fetched = step
        if torch.is_grad_enabled():
            usage.runs_on |= use.fed == step - 1
            usage.loses_draws |= giving.seeks or giving.loader.persistent_workers
            use.fed = step
            self._fed.append(weakref.ref(giving))

    def _trains(self, use: PassUsage) -> bool:
        """Whether it is a pass of a training loader; until one is known, whether it may be."""
        if use.fed is None or self._usages[use.key].runs_on:
            return use.fed is not None
        return (use.made <= 0 or use.lasts) and not any(usage.runs_on for usage in self._usages.values())

    def _seeker(self, under_way: LoaderPass, use: PassUsage) -> Seeker:
        """What will bring this pass to its position after a resume."""
        loader = under_way.loader
        if self._registry.saves(loader):
            return "phalanx" if under_way.origin.early else "loader"
        if may_be_lost(loader):
            return "data"
        if (usage := self._usages[use.key]).endless:
            return "phalanx" if usage.counted else "data"
        if self._trains(use) and (not self._is_checked or self._skips()):
            return "script"
        if self._registry.saves_source(loader) or not self._is_checked:
            return "data"
        return "script" if self._registry.state_owners(loader) else "phalanx"


resets.register(dataloaders.release)


def _on_index(iterator: Any, draw: Callable[[], Any]) -> Any:
    """The hook for an iterator's call of its sampler."""
    current = running.current
    if current is not None and dataloaders.data_of(iterator) is current.loader.dataset:
        return current.index(draw)
    return draw()


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def _is_exempt(loader: Any) -> bool:
    """Whether the loader is under `state.batches`, which may be reading it through an iterable of the script's own."""
    if loader not in exempted and any(str(each.f_globals.get("__name__")).startswith(_BATCHES) for each in _frames()):
        exempt(loader)
    return loader in exempted
