"""`phalanx report`: `reader` parses event logs, `fold` makes runs of the events, and `page` draws them."""
