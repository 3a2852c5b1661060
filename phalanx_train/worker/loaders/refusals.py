"""Refuses, or warns of, a loader outside `state.batches` that a resume would not repeat exactly."""

import logging
import os
from collections.abc import Callable, Mapping
from typing import Any

from phalanx_train.errors import StateError
from phalanx_train.worker.checks.loops import LOOP_HEADERS
from phalanx_train.worker.contents import rng
from phalanx_train.worker.loaders import kinds, sampler_state, streams
from phalanx_train.worker.loaders.carried_state import CarriedState
from phalanx_train.worker.loaders.passes import LoaderPass, PassUsage, is_beside_another
from phalanx_train.worker.loaders.registry import LoaderRegistry, LoaderUsage, may_be_lost

log = logging.getLogger(__name__)


class LoaderChecks:
    """Judges the passes that `Iterators` watches, and records its findings in their `LoaderUsage`.

    Args:
        usages: how each loader has been used, by its key. The caller keeps it up to date.
        passes: the passes that are alive. The caller keeps it up to date.
        skips: whether the script skips into its data by `state.step`.

    Attributes:
        resizable: the job may be resized, so a loader whose position depends on the world size is refused.
        has_warned: the one warning that a process gives has been given.
    """

    def __init__(
        self,
        registry: LoaderRegistry,
        carried: CarriedState,
        usages: Mapping[str, LoaderUsage],
        passes: Mapping[LoaderPass, PassUsage],
        skips: Callable[[], bool],
    ) -> None:
        self._registry, self._carried, self._skips = registry, carried, skips
        self._usages, self._passes = usages, passes
        self.resizable = self.has_warned = False

    def check_pass(self, fed: LoaderPass, use: PassUsage) -> None:
        """At a commit, refuse a pass that fed the step if a resumed script would not continue it."""
        loader, usage = fed.loader, self._usages[use.key]
        if not usage.trains and (not usage.runs_on or (not use.cycled and (fed.ended or fed.left == 0))):
            usage.mark = self._owners_fingerprint(loader)
            return
        use.judged = True
        if may_be_lost(loader):
            return
        saved = self._registry.saves(loader)
        if saved and use.made < 0:
            raise StateError(f"an iterator of {usage.name} was made before State, which cannot move it; make it after")
        if fed.length is not None or usage.usual:  # else its one pass may be endless
            self._carried.check(use)
        is_kept = not usage.trains and (saved or self._is_kept(fed, usage))
        if is_kept and streams.loses_samples(loader.dataset):
            raise StateError(
                f"the state of {usage.name} lacks the samples in its shuffle buffer, which a resume would lose. "
                f"Write the loops as {LOOP_HEADERS}"
            )
        if use.cycled and not usage.trains:
            is_lost = is_kept or (use.in_loop and not is_beside_another(use, self._passes))
            if (is_lost or not self._skips()) and _randomness(fed) != "endless":
                raise StateError(
                    f"itertools.cycle would begin {usage.name} again after a resume. In its place write "
                    f"{kinds.ENDLESS_LOOP}, or call phalanx.untracked(loader) if its place may be lost"
                )
        if not (usage.trains or is_kept or self._skips()):
            randomness = _randomness(fed)
            usage.endless, usage.counted = randomness is not None, randomness == "counted"
            if not usage.endless:
                raise StateError(
                    f"{usage.name} would begin its pass again after a resume. Write the loops as {LOOP_HEADERS}, "
                    "or call phalanx.untracked(loader) if its place may be lost"
                )
        usage.trains = True
        usage.loses_draws |= bool(self._registry.state_owners(loader))
        if self.resizable and not usage.endless:
            raise StateError(
                f"the job may be resized, which changes the split of {usage.name}. Write the loops as {LOOP_HEADERS}, "
                "or give --nnodes one number"
            )

    def _owners_fingerprint(self, loader: Any) -> str:
        owners = [] if self._registry.saves(loader) else self._registry.state_owners(loader)
        return rng.fingerprint([each.state_dict() for each in owners])

    def _is_kept(self, fed: LoaderPass, usage: LoaderUsage) -> bool:
        """Whether an object in the State has tracked the pass through this step, without prefetching ahead of it."""
        owners = self._registry.state_owners(fed.loader)
        runs_ahead = (fed.lookahead or fed.loader.num_workers) and any(map(kinds.counts_requests, owners))
        return bool(owners) and not runs_ahead and usage.mark != self._owners_fingerprint(fed.loader)

    def check_resize(self, under_way: set[str]) -> None:
        """Refuse a resume at another world size if a position would be lost. `under_way` has loader keys."""
        untracked = {self._registry.key(each) for each in self._registry.loaders() if may_be_lost(each)}
        for key, usage in self._usages.items():
            if (key in under_way or (usage.trains and self._skips())) and not usage.endless and key not in untracked:
                raise StateError(
                    f"the job cannot resume at another world size, since {usage.name} was not under state.batches: "
                    "its place is in another split of the data. Resume at the size that saved the checkpoint. "
                    f"A job that may be resized needs the loops {LOOP_HEADERS}"
                )

    def warn_of_worker_draws(self, collators: Mapping[str, rng.WatchedCollator]) -> None:
        """Warn if a training loader's workers draw random numbers that a resume would not repeat."""
        for key, collator in collators.items():
            if collator.drew.value and (usage := self._usages.get(key)) and usage.loses_draws and usage.trains:
                self.warn_once(f"the workers of {usage.name} draw random numbers, which differ after a resume")

    def warn_once(self, difference: str) -> None:
        """Log on rank 0 how a resume differs, unless a warning has been given already."""
        if not self.has_warned and os.environ.get("RANK", "0") == "0":
            log.warning("phalanx: %s; under state.batches(loader) they are the same", difference)
        self.has_warned = True


def _randomness(fed: LoaderPass) -> str | None:
    loader = fed.loader
    if not kinds.is_stream(loader) or loader.num_workers or fed.lookahead or fed.length is not None:
        return None
    with sampler_state.unchanged(kinds.holders(loader)):
        return streams.randomness(loader.dataset, kinds.batch_size(loader), fed.generators)
