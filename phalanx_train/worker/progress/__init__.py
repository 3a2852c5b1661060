"""The fence on collectives, and what it shows the agent: how far a rank has come, and how fast."""
