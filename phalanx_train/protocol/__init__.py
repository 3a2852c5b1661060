"""RRP, the Rank Reformation Protocol, as pure functions from a view of the store to a guarded transaction.

`decide` is the engine's half. The half that every agent plays for itself is `lifecycle` (what it does next), `agent`
(its transactions) and `sealing`. Comments cite the ten rules of docs/protocol.md by number.
"""
