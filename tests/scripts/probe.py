"""Lets the test that started a script see where its workers are, and hold them there."""

import functools
import json
import os
import socket
import time


@functools.cache
def _line(pid):
    connection = socket.socket(socket.AF_UNIX)
    address = os.environ["TEST_POINTS"]
    connection.connect(address if address.startswith("/") else "\0" + address)
    return connection.makefile("rw")


def point(name, **fields):
    """Returns the test's order, which is "go" unless it says otherwise."""
    fields |= {
        "name": name,
        "node": os.environ.get("TEST_NODE") or os.environ.get("PHALANX_POD_NAME"),
        "rank": int(os.environb.get(b"RANK", 0)),  # which does not count as a set-up's reading it
        "epoch": int(os.environb.get(b"PHALANX_EPOCH", 0)),
        "restarts": int(os.environb.get(b"TORCHELASTIC_RESTART_COUNT", 0)),
        "pid": os.getpid(),
        "time": time.monotonic(),
    }
    line = _line(os.getpid())
    print(json.dumps(fields), file=line, flush=True)
    order = line.readline().strip()
    if order == "crash":
        raise RuntimeError("the test ordered a crash")
    while order == "spin":
        pass
    return order
