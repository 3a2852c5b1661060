"""Gives the agent what a worker compiles, and loads what other nodes have compiled before the worker looks for it.

All of it happens within a compile, on the thread that compiles, and none of it can fail the script.
"""

import contextlib
from collections import defaultdict
from collections.abc import Mapping

from phalanx_train.compat import compile_caches, features
from phalanx_train.ipc import artifacts
from phalanx_train.ipc.link import SOCKET_VARIABLE


def install(launched: Mapping[str, str]) -> None:
    """Hook the compiler, which is imported by now. `launched` is the environment as it was before the script ran."""
    if not (agent := launched.get(SOCKET_VARIABLE)) or features.COMPILE_CACHES.missing:
        return
    variants: defaultdict[tuple[str, str], set[int]] = defaultdict(set)

    def load() -> None:
        with contextlib.suppress(Exception):  # torch then compiles it
            artifacts.ask(agent, compile_caches.folder(), compile_caches.load)

    def offer(kind: str, key: str, data: bytes) -> None:
        if (digest := hash(data)) not in (seen := variants[kind, key]):
            seen.add(digest)
            with contextlib.suppress(Exception):
                folder = compile_caches.folder()
                chosen = "" if folder == compile_caches.default_folder() else folder
                artifacts.offer(agent, artifacts.Name(kind, key, len(seen)), chosen, data)

    compile_caches.watch(load, offer)
