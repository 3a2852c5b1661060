"""The zygote: the parent of a node's workers, which has done their slow imports before it forks them."""
