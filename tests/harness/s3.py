"""S3 on loopback: moto's imitation, a real MinIO, and a proxy that makes either misbehave."""

import contextlib
import http.client
import http.server
import logging
import os
import secrets
import shutil
import ssl
import subprocess
import threading
import urllib.request
from typing import NamedTuple
from urllib.parse import urlsplit

from tests.harness.machine import ROOT, TIMEOUT, eventually, free_port

MINIO = ROOT / ".tools" / "minio" / "bin" / "minio"


def environment(port, key="test", secret="test"):
    """With keys and an endpoint, nothing looks for a cloud's metadata service."""
    return {
        "AWS_ACCESS_KEY_ID": key,
        "AWS_SECRET_ACCESS_KEY": secret,
        "AWS_REGION": "us-east-1",
        "AWS_ENDPOINT": f"http://127.0.0.1:{port}",
        "AWS_ALLOW_HTTP": "true",
    }


def inherited_settings():
    """The caller's own variables, which could lead obstore elsewhere."""
    return [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]


def use(server, monkeypatch):
    for variable in inherited_settings():
        monkeypatch.delenv(variable)
    for variable, value in server.env.items():
        monkeypatch.setenv(variable, value)


def _call(server, method, path, context=None):
    request = urllib.request.Request(f"{server.env['AWS_ENDPOINT']}/{path}", method=method)
    handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
    urllib.request.build_opener(*handlers).open(request, timeout=TIMEOUT).close()


class S3:
    """moto, which checks no key."""

    url = "s3://bucket/some/run"

    def __init__(self):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._port = free_port()
        self.env = environment(self._port)

    def start(self):
        """What was stored before a `stop` is still there."""
        from moto.server import ThreadedMotoServer  # slow to import

        self._server = ThreadedMotoServer("127.0.0.1", self._port, verbose=False)
        self._server.start()

    def stop(self):
        self._server.stop()

    def __enter__(self):
        self.start()
        _call(self, "POST", "moto-api/reset")
        _call(self, "PUT", "bucket")
        return self

    def __exit__(self, *_):
        self.stop()


class MinIO:
    """It checks keys, signatures and the region."""

    url = S3.url

    def __init__(self, folder, authority=None):
        """With an `authority`, it speaks TLS."""
        self._data, self._log, self._port = folder / "minio", folder / "minio.log", free_port()
        self.env = environment(self._port, "phalanx", secrets.token_hex(16))
        self._certs, self._context = folder / "minio-certs", None
        self._certs.mkdir()
        if authority:
            for file, name in zip(authority.issue("minio"), ("public.crt", "private.key"), strict=True):
                shutil.copy(file, self._certs / name)
            self._context = ssl.create_default_context(cafile=authority.cert)
            self.env["AWS_ENDPOINT"] = f"https://127.0.0.1:{self._port}"

    def start(self):
        """What was stored before a `stop` is still there."""
        assert MINIO.exists(), "MinIO is not installed; `make test-long` sets it up"
        settings = {
            "HOME": str(self._data.parent),
            "MINIO_ROOT_USER": self.env["AWS_ACCESS_KEY_ID"],
            "MINIO_ROOT_PASSWORD": self.env["AWS_SECRET_ACCESS_KEY"],
            "MINIO_SITE_REGION": self.env["AWS_REGION"],
            "MINIO_UPDATE": "off",
            "MINIO_CALLHOME_ENABLE": "off",
            "MINIO_BROWSER": "off",  # the console would listen on every interface
        }
        command = [MINIO, "server", "--quiet", f"--address=127.0.0.1:{self._port}", "-S", self._certs, self._data]
        with open(self._log, "ab") as log:
            self.process = subprocess.Popen(command, env=settings, stdout=log, stderr=log)
        try:
            eventually(self._is_ready, "MinIO to start")
        except BaseException:
            self.stop()
            raise

    def stop(self):
        self.process.kill()
        self.process.wait(TIMEOUT)

    def __enter__(self):
        (self._data / "bucket").mkdir(parents=True)  # on a single drive, a folder is a bucket
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def _is_ready(self):
        assert self.process.poll() is None, self._log.read_text()
        with contextlib.suppress(OSError):
            _call(self, "GET", "minio/health/cluster", self._context)
            return True


class Request(NamedTuple):
    method: str
    path: str  # with its query
    headers: http.client.HTTPMessage


class Refusal(NamedTuple):
    status: int
    code: str = ""  # S3's own name for the error
    after_effect: bool = False  # the server carries the request out, and its answer is lost


class Proxy:
    """Passes each request on to `server`, unless `refuse(request)` returns a `Refusal`. That call may block."""

    def __init__(self, server):
        self.refuse = lambda request: None
        self.requests = []
        self.url = server.url
        self._target = urlsplit(server.env["AWS_ENDPOINT"]).netloc
        self._port = free_port()
        self.env = server.env | {"AWS_ENDPOINT": f"http://127.0.0.1:{self._port}"}

    def __enter__(self):
        proxy = self

        class Handler(http.server.BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"

            def answer(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                status, headers, body = proxy._answer(Request(self.command, self.path, self.headers), body)
                with contextlib.suppress(ConnectionError):  # the client gives up the other parts when one fails
                    self.send_response_only(status)
                    for name, value in ({"content-length": str(len(body))} | headers).items():
                        self.send_header(name, value)
                    self.end_headers()
                    self.wfile.write(body)

            do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer

        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", self._port), Handler)
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def _answer(self, request, body):
        self.requests.append(request)
        refusal = self.refuse(request)
        if not refusal or refusal.after_effect:
            with contextlib.closing(http.client.HTTPConnection(self._target, timeout=TIMEOUT)) as connection:
                connection.request(request.method, request.path, body, dict(request.headers))
                response = connection.getresponse()
                headers = {name.lower(): value for name, value in response.getheaders()}
                headers.pop("transfer-encoding", None)
                answer = response.status, headers, response.read()
        if refusal:
            text = f"<Error><Code>{refusal.code}</Code><Message>Said by the test.</Message></Error>"
            return refusal.status, {}, b"" if request.method == "HEAD" else text.encode()
        return answer
