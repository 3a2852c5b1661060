"""`phalanx sim`: its flags, and how its results are shown. The simulations are in `phalanx_train.sim`."""
