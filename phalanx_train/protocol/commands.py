"""Tells a spare or a latecomer of a job from an agent of another job that has the same endpoint and id."""

from collections.abc import Iterable

from msgspec.structs import replace

from phalanx_train.protocol.records import AgentRecord, Job


def with_commands(job: Job, members: Iterable[AgentRecord]) -> Job:
    """The record, having taken note of the commands of an epoch's members."""
    known = [member for member in members if member.command_digest]
    digests = tuple(dict.fromkeys([*job.commands, *(member.command_digest for member in known)]))
    return replace(job, command=job.command or next((member.command for member in known), ""), commands=digests)


def holders(job: Job, agents: Iterable[AgentRecord], position: int | None) -> list[AgentRecord]:
    """Those of `agents` that are members at the place that a --node-rank names."""
    members = (agent for agent in agents if agent.peer in job.members)
    return [each for each in members if position == _place(job, each)]


def _place(job: Job, member: AgentRecord) -> int:
    return job.members.index(member.peer) if member.position is None else member.position


def mismatch(job: Job, command: str, digest: str, replaces: int | None) -> str | None:
    """Why an agent with this command cannot be a spare of the job. `replaces` is its --node-rank, if vacant."""
    if not digest or not job.commands or digest in job.commands:
        return None
    if replaces is not None and replaces < job.spec.max_nodes and not job.phase.final:
        return None
    others = f" (or one of {len(job.commands) - 1} other commands)" if len(job.commands) > 1 else ""
    hidden = ", which differs in a part that is not shown" if command == job.command else ""
    return (
        f"it runs `{job.command}`{others}, and this agent was given `{command}`{hidden}. For another job, give another "
        "--rdzv-endpoint or --rdzv-id; to replace a node that this job has lost, give that node's --node-rank"
    )
