"""The test's end of `tests/scripts/probe.py`: it hears of each point that a worker passes, and can hold it there."""

import contextlib
import json
import secrets
import socketserver
import threading
from types import SimpleNamespace

from tests.harness.machine import TIMEOUT


class Hold:
    def __init__(self, points, name, fields):
        self._points, self.name, self.fields = points, name, fields
        self.released = threading.Event()
        self.order = "go"

    def reached(self, count=1):
        """Wait until `count` workers stand at the point, and return the first."""
        return self._points.wait(self.name, count, **self.fields)[0]

    def release(self, order="go"):
        self.order = order
        self.released.set()


class Points:
    def __init__(self, still_possible=lambda: True, address=None):
        """An `address` is a path, for workers in other network namespaces."""
        self.address = address or f"phalanx-test-{secrets.token_hex(8)}"
        self._still_possible = still_possible
        self._passed, self._holds = [], []
        self._news = threading.Condition()
        points = self

        class Handler(socketserver.StreamRequestHandler):
            def handle(self):
                with contextlib.suppress(ConnectionError):
                    for line in self.rfile:
                        self.wfile.write(points._pass(json.loads(line)).encode() + b"\n")

        self._server = socketserver.ThreadingUnixStreamServer(address or "\0" + self.address, Handler)
        self._server.daemon_threads, self._server.block_on_close = True, False
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def hold(self, name, **fields):
        self._holds.append(Hold(self, name, fields))
        return self._holds[-1]

    def seen(self, name, **fields):
        with self._news:
            return [SimpleNamespace(**point) for point in self._passed if _matches(point, name, fields)]

    def wait(self, name, count=1, timeout=TIMEOUT, **fields):
        with self._news:
            for _ in range(timeout):
                if self._news.wait_for(lambda: len(self.seen(name, **fields)) >= count, 1):
                    return self.seen(name, **fields)
                if not self._still_possible():
                    break
        raise AssertionError(f"{len(self.seen(name, **fields))} of {count} workers came to {name} {fields}")

    def close(self):
        for hold in self._holds:
            hold.release()
        self._server.shutdown()
        self._server.server_close()

    def _pass(self, point):
        with self._news:
            self._passed.append(point)
            self._news.notify_all()
        for hold in self._holds:
            if _matches(point, hold.name, hold.fields):
                hold.released.wait()
                return hold.order
        return "go"


def _matches(point, name, fields):
    return point["name"] == name and all(point.get(key) == value for key, value in fields.items())
