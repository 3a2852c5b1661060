"""Keeps a worker and its loader workers alive through a SIGTERM that their agent gets too, as all do under Slurm.

The agent then has the current step sealed, and passes the signal on. A SIGTERM to the worker alone still kills it.
A script's own handler is delayed in the same way, if there is a cold tier for the step.
"""

import contextlib
import functools
import os
import signal
import threading
import time
from collections.abc import Callable
from multiprocessing.popen_fork import Popen
from multiprocessing.process import BaseProcess
from types import FrameType
from typing import Any

from phalanx_train.compat import hooks, linux
from phalanx_train.ipc.control import HOLD, OPEN, PASS, ControlPage

AGENT_TIMEOUT = 2.0  # seconds for the agent to get the same signal
_CHECK_INTERVAL = 1.0  # seconds between looks for the script's own handlers
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_LOADER_EXIT = signal.SIGRTMIN + 12 if hasattr(signal, "SIGRTMIN") else 0


class _DelayedHandler:
    """The script's SIGTERM handler. At a stop, it runs when the agent passes the signal on."""

    def __init__(self, handler: Callable[[int, FrameType | None], object], page: ControlPage) -> None:
        self._handler, self._page, self._pid = handler, page, os.getpid()

    def __call__(self, number: int, frame: FrameType | None) -> None:
        installed = signal.getsignal(signal.SIGTERM)
        is_chained = installed is not self and isinstance(installed, _DelayedHandler)  # which has waited already
        if is_chained or os.getpid() != self._pid or not _is_held(self._page):
            self._handler(number, frame)


class StopSignals:
    """Installs the worker's handling of SIGTERM, and keeps track of the script's own signal handlers."""

    def __init__(self, page: ControlPage, has_cold_tier: bool) -> None:
        self._page = page
        self._has_cold_tier = has_cold_tier
        self._next_check = 0.0
        self._has_thread = False
        self.install()
        _protect_loader_workers(page, lambda: self._is_installed() or self._delay_handler())

    def install(self) -> None:
        """Handle SIGTERM, unless the script does."""
        self._next_check = 0.0
        if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL and _is_main_thread():
            signal.signal(signal.SIGTERM, self._on_sigterm)
            if not self._has_thread:
                self._has_thread = True
                self._reset_in_forks(self._watch_from_thread())

    def check_handlers(self) -> None:
        """Tell the agent which signals the script deals with itself, so that it allows the time for that."""
        if (now := time.monotonic()) >= self._next_check:
            self._next_check = now + _CHECK_INTERVAL
            self._delay_handler()
            blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [])
            for number in _STOP_SIGNALS:
                handler = signal.getsignal(number)
                if number in blocked or (
                    callable(handler) and handler not in (self._on_sigterm, signal.default_int_handler)
                ):
                    self._page.note_handler(number)

    def _delay_handler(self) -> bool:
        """Wrap the script's SIGTERM handler if there is a cold tier, and return whether a wrapped one is installed."""
        handler = signal.getsignal(signal.SIGTERM)
        is_scripts = not (self._is_installed() or isinstance(handler, _DelayedHandler))
        if self._has_cold_tier and is_scripts and callable(handler) and _is_main_thread():
            signal.signal(signal.SIGTERM, _DelayedHandler(handler, self._page))
        return isinstance(signal.getsignal(signal.SIGTERM), _DelayedHandler)

    def _is_installed(self) -> bool:
        return signal.getsignal(signal.SIGTERM) == self._on_sigterm

    def _on_sigterm(self, *_: object) -> None:
        if self._is_installed():  # or else the script's own handler is calling the one that it has replaced
            _die_unless_held(self._page)

    def _watch_from_thread(self) -> int:
        """Handle SIGTERM in a thread too, and return the wakeup descriptor.

        Python runs no handler while the main thread is in a collective.
        """
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        if (earlier := signal.set_wakeup_fd(writer, warn_on_full_buffer=False)) != -1:  # an event loop's
            signal.set_wakeup_fd(earlier)

        def watch() -> None:
            with contextlib.suppress(OSError):
                while numbers := os.read(reader, 256):
                    if signal.SIGTERM in numbers:
                        self._on_sigterm()

        threading.Thread(target=watch, name="phalanx-signals", daemon=True).start()
        return writer

    def _reset_in_forks(self, wakeup: int) -> None:
        """Give each fork the default action for SIGTERM.

        A fork must die when it is terminated, however soon that is, so the signal is blocked until the reset.
        """
        masks = threading.local()

        def block() -> None:
            masks.before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

        def unblock() -> None:
            signal.pthread_sigmask(signal.SIG_SETMASK, masks.before)

        def reset() -> None:
            if self._is_installed():
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
            if (current := signal.set_wakeup_fd(-1)) != wakeup:
                signal.set_wakeup_fd(current)
            unblock()

        os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=reset)


_stop_signals = functools.cache(StopSignals)  # its thread and hooks last as long as the process


def handle(page: ControlPage, has_cold_tier: bool) -> StopSignals:
    """Install the worker's handling of SIGTERM, for the first time or in a later epoch."""
    (signals := _stop_signals(page, has_cold_tier)).install()
    return signals


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _is_held(page: ControlPage) -> bool:
    """Whether the agent has got SIGTERM too and wants the worker to go on. It waits for the agent to say."""
    deadline = time.monotonic() + AGENT_TIMEOUT
    while page.sigterm == OPEN and time.monotonic() < deadline:
        time.sleep(0.01)
    return page.sigterm == HOLD


def _die_unless_held(page: ControlPage | None) -> None:
    if not (page and _is_held(page)):
        linux.reset_signal_handler(signal.SIGTERM)
        os.kill(os.getpid(), signal.SIGTERM)


def _protect_loader_workers(page: ControlPage, is_wanted: Callable[[], bool]) -> None:
    """Have loader workers that start from now on treat SIGTERM as their worker does.

    `terminate` must then end them with another signal.
    """
    start, terminate = BaseProcess.start, Popen.terminate
    page_path = f"/proc/{os.getpid()}/fd/{page.fd}"  # a spawned process inherits no descriptor

    def start_protected(process: Any) -> None:
        target: Any = getattr(process, "_target", None)
        if hooks.is_loader_worker(target) and is_wanted():
            process._target = functools.partial(_run_loader_worker, page_path, target)
            start(process)
            process._popen.is_loader_worker = True
        else:
            start(process)

    def terminate_protected(popen: Any) -> None:
        """multiprocessing calls this at exit too, and not `Process.terminate`."""
        if not getattr(popen, "is_loader_worker", False):
            terminate(popen)
        elif popen.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(popen.pid, _LOADER_EXIT)

    BaseProcess.start = start_protected  # type: ignore[method-assign,assignment]
    Popen.terminate = terminate_protected  # type: ignore[method-assign,assignment]


def _run_loader_worker(page_path: str, loop: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
    """Run a loader worker's loop with our SIGTERM handler.

    torch gives SIGTERM a handler in C that exits with 0 if the parent sent it. That moves to `_LOADER_EXIT`.
    """

    def on_sigterm(*_: object) -> None:
        page = None
        with contextlib.suppress(OSError):  # the worker has gone
            page = ControlPage(os.open(page_path, os.O_RDWR))
        # Once the agent has passed the signal on, torch would raise this process's death inside the script's handler.
        if not (page and page.sigterm == PASS and page.has_handler(signal.SIGTERM)):
            _die_unless_held(page)

    def move_handler() -> None:
        linux.copy_signal_handler(signal.SIGTERM, _LOADER_EXIT)
        signal.signal(signal.SIGTERM, on_sigterm)

    hooks.after_loader_signal_handlers(move_handler)
    loop(*arguments, **keywords)
