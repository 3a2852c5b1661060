"""The hooks that `sitecustomize` gives a worker that starts cold. A warm worker has the same from the zygote."""

import contextlib
import os
import sys
from collections.abc import Mapping

from phalanx_train.errors import StaleEpochError
from phalanx_train.ipc.control import agents_page
from phalanx_train.ipc.link import EPOCH_VARIABLE, SOCKET_VARIABLE, AgentLink, Failed, WatchHello, Welcome

_MAX_MESSAGE = 500


def watch() -> None:
    """Arm the fence, and let the agent ask for this worker's stack."""
    from phalanx_train.worker.progress import fence

    epoch = int(os.environ[EPOCH_VARIABLE])
    with contextlib.suppress(StaleEpochError):  # it is about to be killed
        link = AgentLink(os.environ[SOCKET_VARIABLE], epoch)
        welcome, (fd,) = link.ask(WatchHello(epoch, int(os.environ["RANK"])), Welcome)
        link.close()
        page = agents_page(fd)
        page.offer_stacks(welcome.local_rank)
        if welcome.fence:
            fence.arm(page, epoch, welcome.local_rank)


def report_uncaught(launched: Mapping[str, str]) -> None:
    """Tell the agent that an exception has ended the script, in case the process cannot exit.

    `launched` is the environment as it was before the script ran.
    """
    ended_the_script = sys.last_traceback and sys.last_traceback.tb_frame.f_back is None  # and was not only printed
    # A wrapper may also start helpers, whose failure is not the worker's.
    default_group = sys.modules.get("phalanx_train.compat.default_group")
    is_the_worker = os.getsid(0) == os.getpid() or (default_group and default_group.has_formed)
    if ended_the_script and is_the_worker:
        epoch, message = int(launched[EPOCH_VARIABLE]), f"{type(sys.last_value).__name__}: {sys.last_value}"
        link = AgentLink(launched[SOCKET_VARIABLE], epoch)
        link.tell(Failed(epoch, int(launched["RANK"]), message[:_MAX_MESSAGE].encode(errors="replace").decode()))
        link.keep_open()
