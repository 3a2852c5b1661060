"""Gives a worker that has started cold what a warm one has from the zygote: the fence, and a way to show its stack."""

import contextlib
import os

from phalanx_train.errors import StaleEpochError
from phalanx_train.ipc.control import ControlPage
from phalanx_train.ipc.link import EPOCH_VARIABLE, SOCKET_VARIABLE, AgentLink, WatchHello, Welcome
from phalanx_train.worker import fence


def watch() -> None:
    epoch = int(os.environ[EPOCH_VARIABLE])
    with contextlib.suppress(StaleEpochError):  # it is about to be killed
        link = AgentLink(os.environ[SOCKET_VARIABLE], epoch)
        welcome, (fd,) = link.ask(WatchHello(epoch, int(os.environ["RANK"])), Welcome)
        link.close()
        page = ControlPage(fd)
        page.offer_stacks(welcome.local_rank)
        if welcome.fence:
            fence.arm(page, epoch, welcome.local_rank)
