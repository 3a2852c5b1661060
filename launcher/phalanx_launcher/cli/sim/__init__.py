"""`phalanx sim`: its flags, and how its results are shown. The simulations are in `phalanx_train.sim`."""

MAX_NODES = 131_072  # the largest cluster that can be simulated
