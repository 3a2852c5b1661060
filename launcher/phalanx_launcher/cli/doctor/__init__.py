"""`phalanx doctor`: checks whether a job could run on this node. `checks` lists the checks.

Each runs in child processes, so the command itself imports no torch.
"""
