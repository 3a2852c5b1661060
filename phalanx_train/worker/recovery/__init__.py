"""Recovery in place: a worker leaves the script's `recoverable` function when its epoch ends, and enters it again."""
