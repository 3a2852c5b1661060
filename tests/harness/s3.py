"""S3, as moto plays it on loopback."""

import logging
import urllib.request

from moto.server import ThreadedMotoServer

from tests.harness.machine import PATIENCE, free_port


class S3:
    url = "s3://bucket/some/run"

    def __init__(self):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._port = free_port()
        # With keys and an endpoint, nothing looks for a cloud's metadata service.
        self.env = {
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_REGION": "us-east-1",
            "AWS_ENDPOINT": f"http://127.0.0.1:{self._port}",
            "AWS_ALLOW_HTTP": "true",
        }

    def start(self):
        """What was stored before a `stop` is still there."""
        self._server = ThreadedMotoServer("127.0.0.1", self._port, verbose=False)
        self._server.start()

    def stop(self):
        self._server.stop()

    def __enter__(self):
        self.start()
        self._call("POST", "moto-api/reset")
        self._call("PUT", "bucket")
        return self

    def __exit__(self, *_):
        self.stop()

    def _call(self, method, path):
        request = urllib.request.Request(f"{self.env['AWS_ENDPOINT']}/{path}", method=method)
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=PATIENCE).close()
