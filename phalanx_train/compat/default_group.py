"""Chooses the store of the default process group, in a worker of `phalanx-run`.

torch names a default group's keys alike each time that one is made, so a second group on the same store reads the
first one's addresses. Each gets a prefix here. And a group of all the job's ranks meets at this epoch's store whatever
address the script names, since under a launcher no worker serves a store, and nothing would answer there.
"""

import contextlib
import os
import sys
import threading
import weakref
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from phalanx_train.compat import features, groups

# Such a torch deadlocks if a Gloo group is freed while one of its threads still waits for the GIL, to free a tensor of
# the last collective. So a destroyed group is freed a second later.
_DESTROYS_UNDER_GIL = torch.__version__ < "2.8"

has_formed = False  # a default group, in this process
formed: "weakref.WeakSet[Any]" = weakref.WeakSet()  # those of them that have not been freed
launched: dict[str, str] = {}  # the launcher's variables, whatever the script has made of the environment


class _Hooks:
    def __init__(self, create_store: Any, update_default: Any) -> None:
        self._create_store = create_store
        self._update_default = update_default
        self._forming: tuple[dist.Store, str] | None = None

    def create_store(
        self, hostname: str, port: int, rank: int, world_size: int, timeout: timedelta, *rest: Any, **named: Any
    ) -> Any:
        """Connect a default group to this epoch's store, and leave any other store to torch.

        Called by the handlers of env:// and tcp://, which also serve RPC and groups with other programs.
        """
        is_default = sys._getframe(2).f_code.co_name == "init_process_group"
        if not is_default or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            return self._create_store(hostname, port, rank, world_size, timeout, *rest, **named)
        self._forming, master = None, (launched["MASTER_ADDR"], int(launched["MASTER_PORT"]))
        address = master if world_size == int(launched["WORLD_SIZE"]) else (hostname, port)
        if address[1] != master[1]:  # another program's store, whose other clients would have no prefix
            return self._create_store(*address, rank, world_size, timeout, *rest, **named)
        # Not through torch, which from 2.16 on would serve it if the script had changed MASTER_PORT.
        store = dist.TCPStore(*address, world_size, is_master=False, timeout=timeout)
        # The count is in the store, since a rank may be several programs in turn, as under a shell script.
        counter = f"phalanx/default_groups/{world_size}/{rank}"
        self._forming, earlier = (store, counter), store.add(counter, 0)
        return dist.PrefixStore(f"phalanx/{world_size}/{earlier}", store) if earlier or world_size == 1 else store

    def update_default(self, group: Any) -> None:
        """Set the default group, and count it in the store.

        Only a group that has formed is counted, so a rank that retries after a timeout still meets the others.
        """
        global has_formed
        if group is None and _DESTROYS_UNDER_GIL:
            _keep_gloo_groups()
        self._update_default(group)
        if group is not None:
            has_formed = True
            formed.add(group)
        forming, self._forming = self._forming, None
        if forming and group is not None:
            store, counter = forming
            store.add(counter, 1)


def _keep_gloo_groups() -> None:
    kept = [group for group in groups.existing() if "nccl" not in dist.get_backend(group)]
    timer = threading.Timer(1.0, kept.clear)
    timer.daemon = True
    with contextlib.suppress(RuntimeError):  # the interpreter is ending
        timer.start()


def install(variables: dict[str, str]) -> None:
    """Hook the making of the default group. A torch that lacks the private names is left as it is.

    `variables` is the environment as it was before the script ran. It is updated if the worker outlives its epoch.
    """
    global launched
    launched = variables
    if variables.keys() >= {"MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE"} and not features.DEFAULT_GROUP.missing:
        rendezvous: Any = sys.modules["torch.distributed.rendezvous"]  # as an attribute, that name is a function
        c10d: Any = dist.distributed_c10d
        hooks = _Hooks(rendezvous._create_c10d_store, c10d._update_default_pg)
        rendezvous._create_c10d_store, c10d._update_default_pg = hooks.create_store, hooks.update_default
