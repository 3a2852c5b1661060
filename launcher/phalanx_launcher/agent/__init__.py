"""The agent: the process on each node that joins the job, runs its workers, and watches them and the node."""
