"""Sockets: addresses, length-checked frames, and the port on which agents talk to each other."""
