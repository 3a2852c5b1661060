"""`respawn.py N COMMAND...` keeps N copies of a command running: the quickest supervisor that torchft could have."""

import os
import signal
import sys

count, *command = sys.argv[1:]
children = set()


def stop(number, _):
    for child in children:
        os.kill(child, number)
    sys.exit(1)


signal.signal(signal.SIGTERM, stop)
while True:
    while len(children) < int(count):
        children.add(os.posix_spawn(command[0], command, os.environ))
    children.remove(os.wait()[0])
