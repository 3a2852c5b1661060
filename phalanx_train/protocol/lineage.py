"""Which checkpoint a new epoch can restore (rules 4 and 5)."""

from collections.abc import Iterable

from phalanx_train.protocol.records import AgentRecord, Seal, Source, manifest_hash


def sources_of(seal: Seal, agents: Iterable[AgentRecord]) -> tuple[Source, ...] | None:
    """Who has the checkpoint's shards, or None unless together they have just what was sealed."""
    sources = []
    checksums: dict[int, str] = {}
    for agent in agents:
        for holding in agent.holdings:
            if holding.checkpoint == seal.checkpoint:
                sources.append(Source(agent.peer, tuple(sorted(holding.checksums))))
                checksums |= holding.checksums
    return tuple(sources) if manifest_hash(checksums) == seal.manifest else None


def describe_missing(seal: Seal, agents: Iterable[AgentRecord]) -> str:
    """Say which shards of a sealed checkpoint the agents lack."""
    holdings = (holding for agent in agents for holding in agent.holdings)
    held = {rank for holding in holdings if holding.checkpoint == seal.checkpoint for rank in holding.checksums}
    missing = [rank for rank in range(seal.ranks) if rank not in held]
    checkpoint = f"the checkpoint of step {seal.checkpoint.step}"
    if not missing:
        return f"the shards of {checkpoint} do not match its seal"
    ranks = ", ".join(map(str, missing[:8])) + (f" and {len(missing) - 8} more" if len(missing) > 8 else "")
    return f"no live node has a good copy of {checkpoint} for rank {ranks}"
