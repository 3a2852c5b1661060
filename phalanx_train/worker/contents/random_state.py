"""The process's global random generators (Python's, NumPy's, torch's and CUDA's), and those that a script makes."""

import random
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from phalanx_train.worker.contents.holdings import GENERATORS
from phalanx_train.worker.exemptions import is_untracked

_own = 0  # the number of the GPU that this rank trains on


def set_own_device(device: torch.device) -> None:
    """Note the GPU that this rank trains on.

    CUDA's generators are saved counting from this one, since the rank may resume on a GPU with another number.
    """
    global _own
    if device.type == "cuda":
        _own = torch.cuda.current_device() if device.index is None else device.index


def capture() -> dict[str, Any]:
    """The states of the global generators."""
    state = {"python": of(random), "numpy": np.random.get_state(legacy=False), "torch": torch.get_rng_state()}
    if torch.cuda.is_initialized():
        # A script need not make its own GPU the current one. Reading a generator makes no context.
        by_number = torch.cuda.get_rng_state_all()
        state["cuda"] = {"from_own": by_number[_own:] + by_number[:_own]}
    return state


def reinstate(state: dict[str, Any]) -> None:
    """Give the global generators the states that `capture` returned."""
    put(random, state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if "cuda" in state:
        for number, saved in by_device(state["cuda"], _own, torch.cuda.device_count()).items():
            torch.cuda.set_rng_state(saved, number)


def by_device(
    saved: dict[str, list[torch.Tensor]] | list[torch.Tensor], own: int, count: int
) -> dict[int, torch.Tensor]:
    """The state for each of `count` GPUs, in a rank that trains on number `own`."""
    if isinstance(saved, dict):
        return {(own + distance) % count: state for distance, state in enumerate(saved["from_own"][:count])}
    # Release 0.2.0 saved them by number, and not which was the rank's.
    return dict(enumerate(saved[:count])) | ({own: saved[_likely_own(saved, own)]} if own < count else {})


def _likely_own(states: Sequence[torch.Tensor], own: int) -> int:
    """Guess the rank's own generator: that of the same number if it was drawn on, or else the one drawn on most."""
    offsets = [int.from_bytes(bytes(state[-8:].tolist()), "little") for state in states]  # a state is a seed, and this
    if own < len(states) and (offsets[own] or not any(offsets)):
        return own
    return offsets.index(max(offsets))


def of(generator: Any) -> Any:
    """The state of a generator of Python, NumPy or torch."""
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, np.random.Generator):  # `spawn` draws on the seed sequence, not on the state
        return generator.bit_generator.state, getattr(generator.bit_generator.seed_seq, "state", None)
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    version, words, gauss = generator.getstate()
    return version, np.array(words, dtype=np.uint32), gauss


def put(generator: Any, state: Any) -> None:
    """Give a generator the state that `of` returned."""
    if isinstance(generator, torch.Generator | np.random.RandomState):
        generator.set_state(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state, sequence = state
        if sequence:
            reset_seed_sequence(generator, **sequence)
    else:
        version, words, gauss = state
        generator.setstate((version, tuple(words.tolist()), gauss))


def reset_seed_sequence(generator: np.random.Generator, **arguments: Any) -> None:
    """Make the generator's `SeedSequence` anew from these arguments, in place, since it has no setters."""
    if isinstance(sequence := generator.bit_generator.seed_seq, np.random.SeedSequence):
        np.random.SeedSequence.__init__(sequence, **arguments)


class Generators:
    """The checkpoint's part for generators in the script's variables, which are saved without being given to State.

    They are known by the names that they have when the State is made.

    Attributes:
        saved: by name, these and the ones that were given to the State.
    """

    def __init__(self, variables: Iterable[tuple[str, object]], held: Iterable[object]) -> None:
        given = set(map(id, held))
        self.saved: dict[str, Any] = {
            name: each for name, each in variables if type(each) in GENERATORS and not is_untracked(each)
        }
        self._by_name = {name: each for name, each in self.saved.items() if id(each) not in given}

    def capture(self) -> dict[str, Any]:
        """Each generator's state, by its variable's name."""
        return {name: of(each) for name, each in self._by_name.items()}

    def reinstate(self, saved: dict[str, Any], resized: bool) -> None:
        """Give the generators their saved states, unless the world size has changed."""
        if not resized:  # or else two ranks might come to draw alike
            for name in saved.keys() & self._by_name.keys():
                put(self._by_name[name], saved[name])
