"""Drives the protocol against a store, and offers it to torch as a rendezvous handler."""
