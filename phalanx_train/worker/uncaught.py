"""Tells the agent that an exception has ended a script that started cold, in case its process cannot end."""

import os
import sys
from collections.abc import Mapping

from phalanx_train.ipc.link import EPOCH_VARIABLE, SOCKET_VARIABLE, AgentLink, Failed

_MAX_MESSAGE = 500


def report(launched: Mapping[str, str]) -> None:
    """`launched` is the environment as it was before the script ran."""
    ended_the_script = sys.last_traceback and sys.last_traceback.tb_frame.f_back is None  # and was not only printed
    # A wrapper may also start helpers, whose failure is not the worker's.
    default_group = sys.modules.get("phalanx_train.compat.default_group")
    is_the_worker = os.getsid(0) == os.getpid() or (default_group and default_group.has_formed)
    if ended_the_script and is_the_worker:
        epoch, message = int(launched[EPOCH_VARIABLE]), f"{type(sys.last_value).__name__}: {sys.last_value}"
        link = AgentLink(launched[SOCKET_VARIABLE], epoch)
        link.tell(Failed(epoch, int(launched["RANK"]), message[:_MAX_MESSAGE].encode(errors="replace").decode()))
        link.keep_open()
