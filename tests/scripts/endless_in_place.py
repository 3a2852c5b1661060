"""`endless.py` with a recoverable function."""

from endless_loop import network, train
from probe import point

import phalanx_train as phalanx


@phalanx.recoverable
def run(net):
    try:
        train(net)
    finally:
        point("left")


run(network())
