"""An HTTP relay on loopback between a controller and the test's API server. It counts requests, and can hold them."""

import contextlib
import http.client
import socket
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from tests.harness.machine import TIMEOUT


class Call(NamedTuple):
    method: str
    path: str

    @property
    def is_pin(self):
        return self.method == "PATCH" and "/pods/" in self.path

    @property
    def is_watch(self):
        return "watch=true" in self.path


class ApiRelay(ThreadingHTTPServer):
    daemon_threads = True
    request_queue_size = 64

    def __init__(self, kube):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.upstream, self.tls = kube.port, ssl.create_default_context(cafile=kube.ca)
        self.calls, self.held, self.answers, self.expiries = [], [], [], 0
        self.lock, self.watches = threading.Lock(), {}
        self.holds, self.released, self.drops = lambda call: False, threading.Event(), False

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.release(drop=True)
        self.end_watches()
        self.shutdown()
        self.server_close()

    def hold(self, which):
        self.released.clear()
        self.holds = which

    def hold_pins_after(self, count):
        self.hold(lambda call: call.is_pin and sum(each.is_pin for each in self.calls) > count)

    def release(self, drop=False):
        self.holds, self.drops = lambda call: False, drop
        self.released.set()

    def end_watches(self):
        """Cleanly, as the API server does from time to time: the client asks again from where it was."""
        for connection in list(self.watches):
            with contextlib.suppress(OSError, AttributeError):
                socket.socket.shutdown(connection.sock, socket.SHUT_RDWR)


class _Handler(BaseHTTPRequestHandler):
    """HTTP/1.0, so that an answer ends where its connection does."""

    def _relay(self):
        relay, call = self.server, Call(self.command, self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with relay.lock:
            relay.calls.append(call)
            if held := relay.holds(call):
                relay.held.append(call)
        if held and (not relay.released.wait(2 * TIMEOUT) or relay.drops):
            return
        headers = {name: self.headers[name] for name in ("Authorization", "Content-Type") if name in self.headers}
        connection = http.client.HTTPSConnection("127.0.0.1", relay.upstream, context=relay.tls)
        with contextlib.closing(connection), contextlib.suppress(OSError, http.client.HTTPException):
            connection.request(call.method, call.path, body, headers)
            if call.is_watch:
                relay.watches[connection] = call
            answer = connection.getresponse()
            relay.answers.append((call, answer.status))
            self.send_response(answer.status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            while data := answer.read1(1 << 16):
                relay.expiries += call.is_watch and b'"code":410' in data
                self.wfile.write(data)
        relay.watches.pop(connection, None)

    do_GET = do_POST = do_PATCH = do_PUT = do_DELETE = _relay

    def log_message(self, *_):
        pass
