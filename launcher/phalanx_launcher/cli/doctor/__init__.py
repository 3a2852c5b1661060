"""`phalanx doctor`: could a job run on this node? Each check runs in child processes, so this one imports no torch."""
