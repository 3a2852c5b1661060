"""`endless.py` with a recoverable function."""

from endless_loop import network, train

import phalanx_train as phalanx

phalanx.recoverable(train)(network())
