"""Phalanx beside torchrun, torchft and NVRx, on one model and in one run."""
