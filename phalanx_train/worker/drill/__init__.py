"""A worker's side of `phalanx drill`. Begin with `hook`."""
