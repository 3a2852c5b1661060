"""Event logs of made-up runs, of any size."""

import json
import random


def history(nodes=2, recoveries=2, job="run7", launch="1", start=1.8e9, name="gpu{:03}".format, detail="it crashed"):
    """Every tenth fault, and the first, loses a member to a new spare. Only the first member logs each epoch."""
    dice, events = random.Random(0), []
    members, spares = [name(n) for n in range(nodes)], [name(nodes + n) for n in range(recoveries // 10 + 2)]

    def tell(node, time, event, **fields):
        stamp = {"format": 1, "time": start + time, "job": job, "launch": launch, "node": node, "agent": launch + node}
        events.append({"event": event, **stamp, **fields})

    def commit(time, epoch, cause):
        listed = list(members) if epoch % 10 in (1, 2) else None
        tell(members[0], time, "epoch", epoch=epoch, nodes=nodes, world_size=nodes, restarts=0, members=listed, **cause)
        tell(members[0], time, "phase", phase="Restore", epoch=epoch, revision=3 * epoch)
        tell(members[0], time + 2, "phase", phase="Run", epoch=epoch, revision=3 * epoch + 1)

    commit(0, 1, {})
    for rank, node in enumerate(members):
        tell(node, 0, "role", role="member", epoch=1, ranks=[rank, rank])
    for node in spares:
        tell(node, 0, "role", role="spare", epoch=1)
    time = 0
    for epoch in range(1, recoveries + 1):
        time, rank, is_loss = time + dice.randrange(30, 900), dice.randrange(1, nodes), epoch % 10 == 1
        cause = {"fault": "loss" if is_loss else "crash", "epoch": epoch, "node": members[rank], "detail": detail}
        tell(members[0], time, "phase", phase="Plan", epoch=epoch, revision=3 * epoch + 2, cause=cause)
        if is_loss:
            members[rank] = spares.pop(0)
            tell(members[rank], time + 1, "role", role="member", epoch=epoch + 1, ranks=[rank, rank])
        commit(time + 1, epoch + 1, {"cause": cause})
        for node, load in ((members[0], 1), (members[rank], dice.randrange(2, 9))):
            phases = {"stop": 0.25, "plan": 0.75, "start": 1, "restore": load, "first step": 2}
            timing = {"seconds": 4 + load, "phases": phases, "step": 100 * epoch, "lost": epoch % 7}
            tell(node, time + 4 + load, "recovery", epoch=epoch + 1, complete=True, cause=cause, **timing)
    tell(members[0], time + 20, "log", level="warning", message=detail)
    for node in (*members, *spares):
        tell(node, time + 30, "concern", about=spares[0], standing="drained", detail=detail, barred=True)
        tell(node, time + 99, "verdict", phase="Succeeded", epoch=recoveries + 1, exit_code=0, restarts=0)
        tell(node, time + 100, "exit", exit_code=0)
    tell(spares[0], time + 30, "role", role="spare", epoch=recoveries + 1, standing="drained")
    return [json.dumps(event, ensure_ascii=False) for event in events]
