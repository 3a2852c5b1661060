"""The process's global random generators (Python's, NumPy's, torch's and CUDA's), and those that a script makes."""

import random
from typing import Any

import numpy as np
import torch


def capture() -> dict[str, Any]:
    state = {
        "python": of(random),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
    }
    if torch.cuda.is_initialized():
        # A script need not make its own GPU the current one. Reading a generator makes no context.
        state["cuda"] = torch.cuda.get_rng_state_all()
    return state


def reinstate(state: dict[str, Any]) -> None:
    put(random, state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if "cuda" in state:
        torch.cuda.set_rng_state_all(state["cuda"][: torch.cuda.device_count()])


def of(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, np.random.Generator):  # `spawn` draws on the count of children, not on the state
        return generator.bit_generator.state, getattr(generator.bit_generator.seed_seq, "n_children_spawned", 0)
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    version, words, gauss = generator.getstate()
    return version, np.array(words, dtype=np.uint32), gauss


def put(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator | np.random.RandomState):
        generator.set_state(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state, children = state
        if children:
            generator.spawn(max(0, children - getattr(generator.bit_generator.seed_seq, "n_children_spawned", 0)))
    else:
        version, words, gauss = state
        generator.setstate((version, tuple(words.tolist()), gauss))
