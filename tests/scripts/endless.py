"""DDP with dropout, BatchNorm and every generator, until the step at which the test says "end"."""

from endless_loop import network, train

train(network())
