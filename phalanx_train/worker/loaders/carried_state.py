"""Saves the state that one pass leaves for the next in a loader's parts, whenever the script makes the loader.

A part is a sampler, an iterable data set or a random generator. A checkpoint identifies each part by the script's
variables that lead to it, and a resumed script's part gets its state at its first pass. A part that the loop makes anew
for each pass has nothing to carry.
"""

import copy
import itertools
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from phalanx_train.compat import dataloaders
from phalanx_train.worker.contents import rng
from phalanx_train.worker.contents.holdings import GENERATORS, is_stateful
from phalanx_train.worker.loaders import kinds
from phalanx_train.worker.loaders.frames import Path, ScriptFrames, variables_at_start
from phalanx_train.worker.loaders.passes import LoaderPass, PassUsage, running
from phalanx_train.worker.loaders.registry import LoaderRegistry
from phalanx_train.worker.loaders.sampler_state import AttributeChanges, SamplerAttributes

_SEARCHES = 16  # of the script's variables, for the loaders of one key. A loop may make a loader at each step


@dataclass
class SavedPart:
    """A part in a checkpoint, which stores these fields by name."""

    role: str  # its loader's key, and its place among that loader's parts
    paths: list[Path]
    state: Any  # a generator's state, or another part's `AttributeChanges`
    first: Any  # as it is made: its attributes' digests, or a generator's fingerprint unless the loop seeds it
    ignored: list[str] = field(default_factory=list)  # the attributes that the script sets by its step
    last: dict[str, Any] | None = None  # how its pass began and how far it got, if `state` lacks that pass's effects


@dataclass(eq=False)
class _Part:
    """A live part. `find` returns it, or None once it is freed."""

    find: Callable[[], Any]
    role: str
    paths: list[Path]
    outlives: bool
    use: PassUsage  # of its last pass
    first: Any = None
    ignored: list[str] = field(default_factory=list)
    inherited: AttributeChanges = field(default_factory=dict)  # as that pass began
    left: AttributeChanges = field(default_factory=dict)  # as that pass ended
    attributes: SamplerAttributes | None = None  # until it ends
    is_stateless: bool = False  # it has been through a whole pass and is unchanged

    def end(self) -> None:
        if self.attributes:
            self.left, self.attributes = self.attributes.changes(), None


class CarriedState:
    """Tracks the parts of the script's loaders from pass to pass, and saves and restores their state."""

    def __init__(self, registry: LoaderRegistry, script: ScriptFrames) -> None:
        self._registry, self._script = registry, script
        self._early = weakref.WeakSet(registry.loaders())  # `Resumption` puts back the generators of these
        self._parts: list[_Part] = []
        self._saved: list[SavedPart] = []  # those that the resumed script has yet to use
        self._searches: Counter[str] = Counter()
        self._undo: dict[str, list[Callable[[], object]]] | None = None  # by key, until a resumed script's first commit

    def capture(self, unfinished: list[tuple[LoaderPass, PassUsage]]) -> list[dict[str, Any]]:
        """The parts, for a checkpoint. A resumed script repeats the `unfinished` passes, or takes them as over."""
        found = list(self._saved)
        for part in self._parts:
            if (live := part.find()) is None or not part.outlives:
                continue
            last = next((_describe_unfinished(each) for each, use in unfinished if use is part.use), None)
            if isinstance(live, GENERATORS):
                state = rng.states([live])[0]
            elif last:
                state = part.inherited
            else:
                state = part.attributes.changes() if part.attributes else part.left
            found.append(
                SavedPart(part.role, part.paths, state, part.first, part.ignored, None if part.is_stateless else last)
            )
        return [dict(vars(each)) for each in found]

    def reinstate(self, saved: list[dict[str, Any]]) -> None:
        """Take up what `capture` saved. Each part gets its state in `begin`."""
        self._saved, self._undo = [SavedPart(**each) for each in copy.deepcopy(saved)], {}

    def restored(self) -> None:
        """Make each sampler's final draw on a generator that the State has restored, before the script uses it."""
        unfinished = [
            each for each in self._saved if each.last and each.last["last_draw"] and torch.is_tensor(each.state)
        ]
        variables = dict(variables_at_start()) if unfinished else {}
        early = {id(each) for loader in self._early for each in kinds.generators(loader)}
        for saved in unfinished:
            live = next((variables[path] for path in saved.paths if path in variables), None)
            if not isinstance(live, torch.Generator) or id(live) in early or not saved.last:
                continue
            size, state = saved.last["last_draw"]
            if torch.equal(state, saved.state) and torch.equal(state, live.get_state()):
                torch.randperm(size, generator=live)
                saved.state, saved.last = live.get_state(), None

    def commit(self) -> None:
        """At the first commit: the resumed script's passes can no longer be undone."""
        self._undo = None

    def undo_passes(self, key: str) -> None:
        """Undo the effects on their parts of the passes that the resumed script has made over loaders of this key."""
        for step in reversed((self._undo or {}).pop(key, [])):
            step()

    def begin(self, begun: LoaderPass, use: PassUsage, offer: Callable[[], None]) -> None:
        """Restore the parts of a new pass's loader. `offer` is then called to resume the pass, if it was under way."""
        parts, new = self._parts_of(begun, use)
        holders = [part for part in parts if not isinstance(part.find(), GENERATORS)]
        undo = None if self._undo is None else self._undo.setdefault(use.key, [])
        given = {part: saved for part in new if (saved := self._take_saved(part))}
        if undo is not None:
            undo.append(lambda: self._forget(new, list(given.values())))
        generators = []
        for part, saved in given.items():
            part.outlives, part.ignored = True, saved.ignored
            if part in holders:
                part.left = saved.state
            elif self._restore_generator(part, saved, begun.loader, undo):
                generators.append(part)
        for part in holders:
            self._open(part, given.get(part), undo)
        offer()
        unfinished = (given[part].last for part in (*holders, *generators) if part in given)
        if not begun.replay and (last := next(filter(None, unfinished), None)):
            _finish_previous_pass(begun, last, [part.find() for part in generators if given[part].last])
            for part in holders:
                part.end()
                self._open(part, None, undo)
        for part in parts:
            part.use = use
        begun.at_end(lambda whole: _end([part for part in holders if part.use is use], whole))

    def check(self, use: PassUsage) -> None:
        """Refuse a sampler of this pass that continues an iterator from an earlier pass."""
        for part in self._parts:
            if part.use is use and part.attributes:
                part.attributes.check()

    def _parts_of(self, begun: LoaderPass, use: PassUsage) -> tuple[list[_Part], list[_Part]]:
        """All the loader's parts, and those among them that are seen for the first time."""
        loader, key = begun.loader, self._registry.key(begun.loader, exact=True)
        is_kept = bool(self._registry.state_owners(loader))
        holders = [each for each in kinds.holders(loader) if not (is_kept and is_stateful(each))]
        self._parts = [each for each in self._parts if each.find() is not None]
        known = {id(each.find()): each for each in self._parts}
        parts, new, variables = [], [], None
        for number, live in enumerate([*holders, *begun.generators]):
            if part := known.get(id(live)):
                part.outlives = True
            else:
                if variables is None:
                    self._searches[key] += 1
                    variables = self._script.variables() if self._searches[key] <= _SEARCHES else []
                paths = [path for path, each in variables if each is live]
                outlives = loader in self._early or any(self._script.outlives_loop(path, live) for path in paths)
                role = f"{key}/{number}/{type(live).__name__}"
                part = _Part(_reference(live), role, paths, outlives, use)
                if isinstance(live, GENERATORS) and not self._script.seeds(paths):
                    part.first = rng.fingerprint(rng.states([live]))
                new.append(part)
            parts.append(part)
        # Some generators can only be held strongly, so one that has been replaced is dropped here.
        replaced = {(part.role, tuple(part.paths[:1])) for part in new}
        roles = {part.role for part in new}
        self._parts = new + [
            each
            for each in self._parts
            if each in parts
            or ((each.role, tuple(each.paths[:1])) not in replaced if each.outlives else each.role not in roles)
        ]
        return parts, new

    def _take_saved(self, part: _Part) -> SavedPart | None:
        """Remove and return the saved part that best matches this one, if any does."""

        def likeness(saved: SavedPart) -> tuple[int, bool]:
            return len(set(saved.paths) & set(part.paths)), saved.role == part.role

        kind = part.role.rpartition("/")[2]
        saved = max((each for each in self._saved if each.role.endswith(f"/{kind}")), key=likeness, default=None)
        if saved is None or not (likeness(saved)[0] or (saved.role == part.role and not saved.paths)):
            return None
        self._saved = [each for each in self._saved if each is not saved]
        return saved

    def _forget(self, parts: list[_Part], saved: list[SavedPart]) -> None:
        self._parts = [each for each in self._parts if each not in parts]
        self._saved += saved

    def _restore_generator(
        self, part: _Part, saved: SavedPart, loader: Any, undo: list[Callable[[], object]] | None
    ) -> bool:
        """Give a generator its saved state, unless the script has given it another. Return whether it was given."""
        generator, part.first = part.find(), saved.first
        found = rng.fingerprint(rng.states([generator]))
        if loader in self._early:
            return False
        if undo is not None:
            before = rng.states([generator])
            undo.append(lambda: rng.set_states([generator], before))
        if is_ours := found in (saved.first, rng.fingerprint([saved.state])):
            rng.set_states([generator], [saved.state])
        return is_ours

    def _open(self, part: _Part, saved: SavedPart | None, undo: list[Callable[[], object]] | None) -> None:
        part.end()
        part.inherited = {key: each for key, each in part.left.items() if key not in part.ignored}
        attributes = part.attributes = SamplerAttributes([part.find()], part.inherited, undoable=undo is not None)
        if saved:
            changed = {key for key, digest in attributes.origins.items() if saved.first.get(key, digest) != digest}
            part.ignored = sorted({*part.ignored, *changed})
        part.first = attributes.origins
        if undo is not None:
            undo.append(attributes.undo)


def _end(parts: list[_Part], whole: bool) -> None:
    for part in parts:
        part.end()
        part.is_stateless = whole and not part.left


def _reference(part: Any) -> Callable[[], Any]:
    try:
        return weakref.ref(part)
    except TypeError:
        return lambda: part


def _describe_unfinished(unfinished: LoaderPass) -> dict[str, Any]:
    origin, is_over = unfinished.origin, unfinished.left == 0
    return {
        "generators": origin.ordered,
        "epoch": origin.epoch,
        "batches": unfinished.position,
        "may_be_over": not unfinished.left,
        "last_draw": kinds.last_draw(unfinished.loader) if is_over else None,
    }


def _finish_previous_pass(begun: LoaderPass, last: dict[str, Any], generators: list[Any]) -> None:
    """Run the sampler or the stream through the previous pass, which the original run finished after the snapshot.

    Of the loader's own generators, only `generators` have yet to make the draws of that pass's end.
    """
    loader, own = dataloaders.base(begun.loader), begun.generators
    if not last["generators"] or (kinds.is_stream(loader) and loader.num_workers):
        return
    ahead = loader.num_workers * (loader.prefetch_factor or 0)
    with kinds.replaced(running, "current", None), kinds.in_epoch(loader, last["epoch"]):
        with rng.kept(own):
            rng.reinstate(own, last["generators"])
            batches = kinds.unloaded(loader)
            for _ in itertools.islice(batches, last["batches"] + ahead):
                pass
        if last["may_be_over"] and not ahead:
            others = [each for each in own if not any(each is one for one in generators)]
            before, states = rng.capture(own), rng.states(others)
            if next(batches, None) is not None:  # the script had left it early
                rng.reinstate(own, before)
            rng.set_states(others, states)
