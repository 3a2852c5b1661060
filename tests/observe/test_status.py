"""`phalanx status`."""

import json

import pytest

from phalanx_launcher.cli.status import draw, summarise
from phalanx_train.protocol.keys import Keys
from phalanx_train.protocol.records import AgentRecord, Concern, Job, Move, Peer, Phase, Spec, Stall, Standing
from phalanx_train.protocol.view import Seen, View
from tests.observe.looks import status


@pytest.mark.slow
def test_status_shows_the_job_and_keeps_names_as_text(job):
    hold = job.points.hold("step", step=3)
    job.configure("count.py", 3, nproc_per_node=2, snapshot_every=1)
    job.start("[bold]a")
    hold.reached(2)
    job.start("bé")
    job.until(lambda view: len(view.live) == 2 and view.seals[0].checkpoint.step == 2, "a spare and a seal")
    summary = json.loads(status(job, "--json").stdout)
    assert (summary["phase"], summary["epoch"], summary["sealed"]) == ("Run", 1, {"epoch": 1, "step": 2})
    assert [(node["role"], node["ranks"]) for node in summary["nodes"]] == [("member", [0, 1]), ("spare", [])]
    assert f"{job.named('[bold]a')}  member  0-1" in status(job).stdout
    assert job.named("b\\xe9") in status(job, PYTHONIOENCODING="ascii").stdout
    assert "has no job \\udcff" in status(job, "--rdzv-id", "\udcff").stderr
    unknown = status(job, "--rdzv-id", "typo")
    assert unknown.returncode == 1
    assert unknown.stderr == f"phalanx: error: {job.endpoint} has no job typo; its jobs are: {job.id}\n"


def test_status_shows_each_concern_and_the_move_as_text():
    a, b, c = (Peer(name, name, "10.0.0.1", 1, 2) for name in "abc")
    job = Job(
        run=1,
        key="",
        spec=Spec("", 2, 2),
        epoch=3,
        phase=Phase.RUN,
        members=(a, b),
        barred=(Concern("c", Standing.DRAINED), Concern("away", Standing.QUARANTINED, "3 failures")),
        move=Move("a", "it is suspect", step=70),
    )
    records = [
        AgentRecord(run=1, peer=a, suspect="Xid 79\n\x1b[2Jé", slow="rank 1 takes twice as long"),
        AgentRecord(run=1, peer=b, stopped=2, stall=Stall(3, ((69, 4), (69, 3)))),
        AgentRecord(run=1, peer=c, stopped=2, stall=Stall(2, ()), leaving="SIGTERM"),
    ]
    summary = summarise(View(Keys("j"), job, 1, {one.peer.node: Seen(one, 1) for one in records}, {}, ()))
    standings = [node["standings"] for node in summary["nodes"]]
    assert standings == [["suspect", "slow"], ["stalled"], ["leaving", "drained"]]
    assert {" ".join(line.split()) for line in draw(summary).splitlines()} >= {
        "moving a: it is suspect, after step 70",
        "a member 0-1 live, suspect, slow no 10.0.0.1",
        r"a is suspect: Xid 79\n\x1b[2Jé",
        "away is quarantined: 3 failures",
    }
