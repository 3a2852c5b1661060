"""One reader for each input format. Each tells a `Survey` what its input says of some nodes."""
