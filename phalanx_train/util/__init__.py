"""Helpers that several parts of the library share."""
