"""`phalanx.recoverable`: calls a function again in each epoch, in the process that has run the script's set-up."""

import contextlib
import functools
import inspect
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Generic, ParamSpec, TypeVar

import torch

from phalanx_train.compat import default_group, forks, libraries, rank_holders
from phalanx_train.compat.collective_errors import mentions_lost_peer
from phalanx_train.errors import StaleEpochError
from phalanx_train.ipc.link import SOCKET_VARIABLE, AgentLink, CannotStay, Caught, Fork, Launch, Quiet, Runs, Waiting
from phalanx_train.util import garbage
from phalanx_train.util.stamps import stamp_of
from phalanx_train.worker import checkpointer, cold_start
from phalanx_train.worker.drill import hook, leaks
from phalanx_train.worker.recovery import standby, variables
from phalanx_train.worker.recovery.leaving import MAX_MESSAGE, Entry
from phalanx_train.worker.recovery.set_up import SetUp, private_bytes
from phalanx_train.worker.script_code import stack

P = ParamSpec("P")
T = TypeVar("T")

_MAX_TRACE = 1500  # characters, so that it fits one packet with the message
_has_been_called = False


def recoverable(function: Callable[P, T]) -> Callable[P, T]:
    """Keep this process through a recovery: leave the function when the job is re-formed, and call it again.

    What comes before the call is the set-up, which runs once in each process. Make the process groups, all that holds
    one, and the `State` inside. Each call finds the set-up's objects as the first did. Outside `phalanx-run`, and
    after the first call of any such function, it is an ordinary call.
    """
    kinds = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
    if not callable(function) or any(is_kind(function) for is_kind in kinds):
        raise TypeError(f"phalanx.recoverable takes a function that has trained when it returns, not {function!r}")

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        global _has_been_called
        is_worker = SOCKET_VARIABLE in default_group.launched and os.getsid(0) == os.getpid()
        if _has_been_called or not is_worker or threading.current_thread() is not threading.main_thread():
            return function(*args, **kwargs)
        _has_been_called = True
        return _Worker(functools.partial(function, *args, **kwargs), sys._getframe(1)).run()

    return call


class _Worker(Generic[T]):
    """A process at the call of its `recoverable` function."""

    def __init__(self, call: "functools.partial[T]", caller: FrameType) -> None:
        variables.stop_watching()
        libraries.end_idle_threads()
        self._call = call
        self._launched = default_group.launched
        self._is_bound = default_group.has_formed or checkpointer.current.cache_info().currsize > 0
        self._set_up = SetUp(call, list(stack(caller)), self._is_bound)
        if not self._set_up.obstacle:
            garbage.freeze()  # leaving collects garbage, and a State searches the heap
        self._has_started_cuda = forks.holds_cuda()
        self._forks = not (self._is_bound or self._has_started_cuda) and standby.can_fork(self._set_up)
        self._offsets = standby.read_offsets() if self._forks else {}

    def run(self) -> T:
        """Enter the function in one epoch after another, until it returns or raises."""
        launch, link = self._wait_for_first_rank()
        with contextlib.closing(link):
            while True:
                variables.adopt(self._launched, *launch)
                self._set_up.settings.note_launch()
                if hook.DRILL_VARIABLE in os.environ:
                    leaks.note_entry(self._call)
                rank_holders.set_ranks()
                cold_start.watch()
                entry = Entry(link, self._set_up)
                try:
                    result = self._call()
                except BaseException as error:
                    if not self._is_end_of_epoch(error, entry, link):
                        raise
                else:
                    if not entry.end(has_returned=True):
                        garbage.unfreeze()
                        return result
                    del result  # the script has caught the fence's error
                launch = self._leave(entry, link)

    def _wait_for_first_rank(self) -> tuple[tuple[Launch, list[int]], AgentLink]:
        """Wait for a rank, and leave a fork behind as its standby. The fork does the same."""
        parent = 0
        while True:
            waiting = Waiting(
                pid=os.getpid(),
                forked_from=parent,
                is_bound=self._is_bound,
                has_started_cuda=self._has_started_cuda,
                is_watched=bool(variables.watched),
                private_bytes=private_bytes(),
                obstacle=self._set_up.obstacle[:MAX_MESSAGE],
            )
            with self._waiting():
                link, parent = variables.connect(self._launched), os.getpid()
                link.tell(waiting)
                for file in () if waiting.forked_from else self._set_up.files:
                    link.tell(Runs(os.fsencode(file), stamp_of(file)))
                if launch := self._fork_until_launch(link):
                    standby.seek(self._offsets)
                    return launch, link
            self._set_up.settings.put_back_draws()  # Python seeds its generator anew in a fork
            link.close()

    def _fork_until_launch(self, link: AgentLink) -> tuple[Launch, list[int]] | None:
        """Make the forks that the agent wants, until it gives this process a rank. Returns None in a fork."""
        while True:
            order, streams = link.receive(Launch, Fork)
            is_wanted = not (isinstance(order, Launch) and order.has_standby)
            if is_wanted and self._forks and standby.has_room() and standby.fork():
                for stream in streams:
                    os.close(stream)
                return None
            if isinstance(order, Launch):
                return order, streams

    def _is_end_of_epoch(self, error: BaseException, entry: Entry, link: AgentLink) -> bool:
        """Whether to leave the function. For an error that another rank has caused, it waits for the agent's word."""
        if isinstance(error, SystemExit | KeyboardInterrupt):
            return entry.end()
        is_echo = any(map(_is_echo, _causes(error)))
        if not entry.is_over and (is_echo or not self._set_up.may_catch()):
            message = f"{type(error).__name__}: {error}"[:MAX_MESSAGE]
            trace = "".join(traceback.format_exception(error))[-_MAX_TRACE:]
            with contextlib.suppress(StaleEpochError):
                link.tell(Caught(time.time(), *(text.encode(errors="replace").decode() for text in (message, trace))))
                if is_echo and not self._set_up.obstacle:
                    entry.wait()
        return entry.end()

    def _leave(self, entry: Entry, link: AgentLink) -> tuple[Launch, list[int]]:
        try:
            obstacle = entry.clean_up()
        except Exception as error:
            obstacle = f"leaving the function raised {type(error).__name__}: {error}"
        with self._waiting():
            return link.ask(CannotStay(" ".join(obstacle.split())[:MAX_MESSAGE]) if obstacle else Quiet(), Launch)

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        """Wait for the agent. No code of the script runs, not even at exit, since it could save untrained weights."""
        try:
            with self._set_up.settings.without_signal_handlers():
                yield
        except StaleEpochError:
            os._exit(1)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _is_echo(error: Any) -> bool:
    """Whether it is the fence's error, or torch's for a rank that has gone. torch passes both on as text."""
    is_torchs = isinstance(error, RuntimeError) or type(error).__module__.startswith(torch.__name__)
    text = f"{type(error).__name__}: {error}"
    return StaleEpochError.__name__ in text or (is_torchs and mentions_lost_peer(text))
