"""Writes down all that a worker can see of how it was started, and says a little on each stream."""

import atexit
import gc
import json
import os
import signal
import sys
import threading

rank, attempt = os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]
streams = (sys.stdin, sys.stdout, sys.stderr)
seen = {
    "env": dict(os.environ),
    "argv": sys.argv,
    "interpreter": {
        "orig_argv": sys.orig_argv,
        "path": sys.path,
        "flags": str(sys.flags),
        "main": {name: type(value).__name__ for name, value in globals().items() if name.startswith("__")},
        "preloaded": sorted({"torch", "numpy", "sympy"} & sys.modules.keys()),
        "streams": [(each.name, each.encoding, each.errors, each.write_through, each.isatty()) for each in streams],
        "signals": {number: str(signal.getsignal(number)) for number in signal.valid_signals()},
        "blocked": sorted(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
        "wakeup": signal.set_wakeup_fd(-1),
        "gc": (gc.isenabled(), gc.get_threshold()),
        "recursion": sys.getrecursionlimit(),
        "threads": threading.active_count(),
        "leads a session": os.getsid(0) == os.getpid(),
        "inheritable": os.popen("ls /proc/self/fd").read().split(),
    },
    "name": (__name__, __file__, __package__ or None),
    "cwd": os.getcwd(),
    "nice": os.nice(0),
    "cpus": sorted(os.sched_getaffinity(0)),
}
with open(f"seen-{rank}-{attempt}.json", "w") as file:
    json.dump(seen, file)
for stream, name in ((1, "out"), (2, "err")):
    os.write(stream, f"@ rank {rank} {name}\n@ rank {rank} {name} loss\n".encode())
if "--run-path" not in sys.argv:
    atexit.register(os.write, 1, f"@ rank {rank} exits\n".encode())
