"""The state of a process that is in none of the script's objects: random generators, handlers and torch's switches."""

import contextlib
import functools
import logging
import os
import random
import signal
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from phalanx_train.compat import reentry

_ATTRIBUTES = (
    *((sys, name) for name in ("excepthook", "stdout", "stderr")),
    *((torch.backends.cudnn, name) for name in ("enabled", "benchmark", "deterministic")),
)
_SWITCHES: list[tuple[Callable[[], Any], Callable[[Any], object]]] = [
    (os.getcwd, os.chdir),
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.is_grad_enabled, torch.set_grad_enabled),
    (torch.get_num_threads, torch.set_num_threads),
    (
        lambda: (torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()),
        lambda kept: torch.use_deterministic_algorithms(kept[0], warn_only=kept[1]),
    ),
    (reentry.default_device, torch.set_default_device),
    (reentry.precisions, reentry.set_precisions),
    *((functools.partial(getattr, *each), functools.partial(setattr, *each)) for each in _ATTRIBUTES),
    *((each.copy, functools.partial(each.__setitem__, slice(None))) for each in (sys.path, sys.argv)),
]


class Settings:
    """That state, as it is when this is made."""

    def __init__(self, is_scripts: Callable[[str], bool]) -> None:
        """`is_scripts` tells the script's modules by their names."""
        self._is_scripts = is_scripts
        self._switches = [(get, put, get()) for get, put in _SWITCHES]
        self._env = dict(os.environb)
        self._signals = {number: signal.getsignal(number) for number in signal.valid_signals()}
        self._handlers = {logger: list(logger.handlers) for logger in _loggers()}
        self._trace = sys.gettrace()
        self._draws = random.getstate(), np.random.get_state(), torch.get_rng_state()
        self._cuda_draws = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        self._seed = torch.initial_seed()  # which `torch.manual_seed` keeps for when CUDA starts

    def put_back(self) -> None:
        """Make it all so again."""
        for get, put, value in self._switches:
            if get() != value:
                put(value)
        for name in os.environb.keys() - self._env.keys():
            del os.environb[name]
        os.environb.update(self._env)
        for number, handler in self._signals.items():
            # torch installs its handler for a loader's dead workers only once.
            if handler is not None and number != signal.SIGCHLD and signal.getsignal(number) != handler:
                signal.signal(number, handler)
        for logger in _loggers():
            package = logger.name.partition(".")[0]
            if package not in sys.modules or self._is_scripts(package):  # a library adds its handlers only once
                logger.handlers = list(self._handlers.get(logger, ()))
        self.put_back_draws()

    def put_back_draws(self) -> None:
        """Put back the global random generators."""
        python, numpy, torchs = self._draws
        was_seeded = torch.initial_seed() != self._seed  # by the function
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(torchs)
        if self._cuda_draws:
            torch.cuda.set_rng_state_all(self._cuda_draws)
        elif torch.cuda.is_initialized():
            for generator in torch.cuda.default_generators:
                generator.manual_seed(self._seed if was_seeded else generator.initial_seed())

    def put_back_tracing(self) -> None:
        """End the tracing by which `State` follows a loop. Freeing one of the loop's frames may turn it on again."""
        sys.settrace(self._trace)

    def note_launch(self) -> None:
        """Take the environment as it now is, with a new epoch's variables."""
        self._env = dict(os.environb)

    @contextlib.contextmanager
    def without_signal_handlers(self) -> Iterator[None]:
        """Give the default action to the signals that the set-up has handlers for."""
        handled = {number: each for number, each in self._signals.items() if callable(each)}
        for number in handled:
            signal.signal(number, signal.SIG_DFL)
        yield
        for number, handler in handled.items():
            signal.signal(number, handler)


def _loggers() -> list[logging.Logger]:
    return [logging.root, *(each for each in logging.root.manager.loggerDict.values() if type(each) is logging.Logger)]
