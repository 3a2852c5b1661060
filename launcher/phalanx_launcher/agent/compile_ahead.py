"""The process in which a spare has torch load the members' compile caches, and build the kernels for its own CPU."""

import sys

from phalanx_train.compat import compile_caches
from phalanx_train.compat.linux import die_with
from phalanx_train.ipc import artifacts


def main(parent: str, agent: str) -> int:
    """Returns 1 if a graph's kernels could not be built, as when they need something that the script defines."""
    die_with(int(parent))
    keys: list[str] = []
    artifacts.ask(agent, compile_caches.folder(), lambda data: keys.extend(compile_caches.load(data)))
    failed = False
    for key in keys:
        try:
            compile_caches.build_kernels(key)
        except Exception as error:
            print(repr(error), file=sys.stderr)
            failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
