"""RRP, the Rank Reformation Protocol, as pure functions from a view of the store to a guarded transaction.

`decide` is the engine's half and `agent` the half that every agent plays for itself. Comments cite
the ten rules of docs/protocol.md by number.
"""
