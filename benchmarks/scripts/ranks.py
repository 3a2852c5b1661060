"""`ranks.py FIRST N COMMAND...` runs a command once for each of N ranks, and lets the others live if one dies.

It adopts their daemons, so that those die with the node.
"""

import contextlib
import ctypes
import os
import signal
import sys

PR_SET_CHILD_SUBREAPER = 36
first, count, *command = sys.argv[1:]
ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
ranks = range(int(first), int(first) + int(count))
children = {os.posix_spawn(command[0], command, os.environ | {"RANK": str(rank)}) for rank in ranks}
signal.signal(signal.SIGTERM, lambda number, _: [os.kill(child, number) for child in children])
with contextlib.suppress(ChildProcessError):
    while True:
        children.discard(os.wait()[0])
