"""Measures, on a step now and then, how long a rank spends outside collectives. A straggler's time is the longest."""

import contextlib
import math
import statistics
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from phalanx_train.ipc.control import WorkerCounters

_INTERVAL = 0.25  # seconds between the steps that are measured
_WARM_UP = 2  # steps
_MAX_SPANS = 10_000
_SAMPLES = 7  # of which the median counts, so that an evaluation or a save does not


class _HostMoment:
    """A reading of the host's clock, with the methods of a CUDA event that are used here."""

    def __init__(self) -> None:
        self.at = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, later: "_HostMoment") -> float:
        return (later.at - self.at) * 1000


class Stopwatch:
    """Times a step and its collectives, and publishes the median time outside them.

    On a GPU the host runs ahead, so times are events on the stream, read once they have passed. The script need not
    have made its GPU the current one. At any error the measuring ends, and training goes on.
    """

    def __init__(self, counters: WorkerCounters, device: torch.device) -> None:
        self.running = False
        self._counters = counters
        self._gpu = device if device.type == "cuda" else None
        self._steps = 0
        self._due = 0.0
        self._spans: list[list[Any]] = []  # the step's beginning and end, and then each collective's
        self._samples: deque[float] = deque(maxlen=_SAMPLES)

    def begin_step(self) -> None:
        """Start to time the next step, if a measurement is due and the last has been read."""
        self._steps += 1
        if self._steps > _WARM_UP and time.monotonic() >= self._due:
            with self._or_give_up():
                if not self._is_capturing() and self._read():
                    self._due = time.monotonic() + _INTERVAL
                    self._spans, self.running = [[self._now()]], True

    def end_step(self) -> None:
        """Stop timing the step."""
        if self.running:
            self.running = False
            self._end(self._spans[0])

    def begin_collective(self) -> list[Any] | None:
        """Start a collective's span, to be given to `follow`; None if this step is not being timed."""
        if len(self._spans) > _MAX_SPANS:  # this is no step, but whatever follows the last
            self._spans, self.running = [], False
        with self._or_give_up():
            if self.running and not self._is_capturing():
                self._spans.append([self._now()])
                return self._spans[-1]
        return None

    def follow(self, span: list[Any], result: object) -> None:
        """End the span when the operator's work is done; at once if it has none that can tell."""
        if isinstance(work := result[-1] if isinstance(result, tuple) else result, torch.ScriptObject):
            with contextlib.suppress(RuntimeError, AttributeError):
                # On a GPU this is called at once, on a stream that waits for the collective.
                dist.Work.unbox(work).get_future().add_done_callback(lambda _: self._end(span))
                return
        self._end(span)

    def _end(self, span: list[Any]) -> None:
        with self._or_give_up():
            if self._is_capturing():  # an event that is recorded into a graph cannot be read
                self._spans, self.running = [], False
            else:
                span.append(self._now())

    @contextlib.contextmanager
    def _or_give_up(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, ValueError):
            self._spans, self.running, self._due = [], False, math.inf
            self._counters.outside = 0

    def _read(self) -> bool:
        """Add the last measured step to the samples. False if its events have not all passed yet."""
        if not self._spans:
            return True
        if not all(moment.query() for span in self._spans for moment in span):
            return False
        (began, ended), *collectives = self._spans
        self._spans, outside, free_from = [], 0.0, 0.0
        length = began.elapsed_time(ended)
        for start, *stop in collectives:
            outside += max(min(began.elapsed_time(start), length) - free_from, 0)
            free_from = max(free_from, began.elapsed_time(stop[0]) if stop else length)
        self._samples.append((outside + max(length - free_from, 0)) / 1000)
        if len(self._samples) == _SAMPLES:
            self._counters.outside = statistics.median(self._samples)
        return True

    def _now(self) -> Any:
        if self._gpu is None:
            return _HostMoment()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._gpu))
        return event

    def _is_capturing(self) -> bool:
        if self._gpu is None:
            return False
        with torch.cuda.device(self._gpu):
            return bool(torch.cuda.is_current_stream_capturing())
