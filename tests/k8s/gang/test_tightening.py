"""A widened job's idle spares move to nearer Nodes."""

import pytest
from msgspec.structs import replace

from phalanx_launcher.config.gang_api import CLAIM_LABEL, NODE_ANNOTATION
from phalanx_launcher.k8s.gang import objects
from phalanx_launcher.k8s.gang.decide import Evict, decide, pod_actions
from phalanx_launcher.k8s.gang.jobs import wide_job
from phalanx_launcher.k8s.gang.model import KubeNode, PodStage, Requirement, Term
from phalanx_train.protocol.records import Checkpoint, Concern, Job, Move, Peer, Phase, Source, Spec, Standing
from tests.k8s.gang.test_decisions import GPUS, Model


def repaired(nodes, lost, size, spares):
    """A gang that began in rack a, and whose replacements have had to go to other racks."""
    model = Model(nodes)
    model.claim("job", size, spares=spares)
    model.settle().lose(*lost.split())
    for _ in lost.split():
        model.pod("job")
    model.settle()
    model.pods = {uid: replace(pod, ran=True) for uid, pod in model.pods.items()}
    return model


def train(model, members, keepers="", sources="", drained="", sealed_in=2, **fields):
    """Tell the controller which Nodes' pods have which part in the job."""
    peers = {pod.node: Peer(f"{pod.name}.{pod.uid[:8]}@{pod.node}", "1", "", 1, 1) for pod in model.of("job")}
    parts = {"members": members, "keepers": keepers}
    fields = {"phase": Phase.RUN, "widened": True} | fields
    fields |= {part: tuple(map(peers.get, nodes.split())) for part, nodes in parts.items()}
    fields["sources"] = tuple(Source(peers[node], (0,)) for node in sources.split())
    fields["barred"] = tuple(Concern(peers[node].node, Standing.DRAINED, "") for node in drained.split())
    job = Job(spec=Spec("1", 2, 2), run=1, key="", epoch=2, **fields)
    found = wide_job(model.world().gangs[0], job, Checkpoint(sealed_in, 5))
    model.known["wide"] = {"uid-job": found} if found else {}


def bring_back(model, name, **fields):
    model.machines[name] = KubeNode(name, {"rack": name[0]}, dict(GPUS), **fields)
    model.now += 10


@pytest.fixture
def model():
    model = repaired("a1 a2 a3 b1 c1", "a2 a3", 2, 1)
    assert model.nodes("job") == ["a1", "b1", "c1"]
    bring_back(model, "a2")
    return model


def test_an_idle_spare_moves_to_a_near_node_that_is_kept_for_it(model):
    train(model, "a1 b1")
    assert model.transact(next(decide(model.world()))[1].txn)
    (spare,) = (pod for pod in model.of("job") if pod.node == "c1")
    assert list(pod_actions(model.world().gangs[0])) == [Evict(spare, "a2")]
    model.claim("other", 1)
    assert model.phase("other") == "Queued"
    assert model.settle().nodes("other") == ["c1"]
    model.pod("job")
    assert model.settle().nodes("job") == ["a1", "a2", "b1"]

    model.pods = {uid: replace(pod, ran=True) for uid, pod in model.pods.items()}
    bring_back(model, "a0")
    for members in ("a1 b1", "a1 a2"):
        train(model, members)
        assert model.known["wide"] and model.settle().nodes("job") == ["a1", "a2", "b1"]


@pytest.mark.parametrize(
    "job", [{"keepers": "c1"}, {"widened": False}, {"sealed_in": 1}, {"move": Move("b1", "")}, {"phase": Phase.FAILED}]
)
def test_no_spare_moves_if_it_holds_a_shard_or_the_job_would_not_follow(model, job):
    train(model, "a1 b1", **job)
    assert model.settle().nodes("job") == ["a1", "b1", "c1"]


def test_a_node_must_have_been_ready_for_a_while(model):
    model.machines["a2"] = replace(model.machines["a2"], ready_since=model.now - 9)
    train(model, "a1 b1")
    assert model.settle().nodes("job") == ["a1", "b1", "c1"]
    model.now += 1
    assert model.settle().nodes("job") == ["a1", "b1"]


def test_a_queued_gang_gets_the_node_first(model):
    train(model, "a1 b1")
    model.claim("other", 1)
    assert (model.settle().nodes("other"), model.nodes("job")) == (["a2"], ["a1", "b1", "c1"])


def test_no_spare_moves_unless_there_are_enough_to_tighten():
    model = repaired("a1 a2 a3 a4 b1 c1 d1", "a2 a3 a4", 3, 1)
    bring_back(model, "a2")
    bring_back(model, "a3")
    train(model, "a1 b1 c1")
    assert model.known["wide"] and model.settle().nodes("job") == ["a1", "b1", "c1", "d1"]


@pytest.mark.parametrize("own", [[], [{"key": "pool", "operator": "Exists"}]])
def test_a_bound_pod_needs_what_it_did_before_its_pin(own):
    term = {"matchExpressions": own, "matchFields": [{"key": "metadata.name", "operator": "In", "values": ["a1"]}]}
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}}
    metadata = dict.fromkeys(("uid", "namespace", "name", "resourceVersion"), "x")
    metadata |= {"labels": {CLAIM_LABEL: "job"}, "annotations": {NODE_ANNOTATION: "a1"}}
    pod = objects.pod_info({"metadata": metadata, "spec": {"containers": [], "nodeName": "a1", "affinity": affinity}})
    assert pod.pod.needs.terms == ((Term((Requirement("pool", "Exists"),)),) if own else ())


def test_a_former_member_is_idle_once_the_new_ones_have_sealed(model):
    train(model, "a1 b1", sources="c1")
    assert model.settle().nodes("job") == ["a1", "b1"]


@pytest.mark.parametrize("why", ["cordoned", "drained"])
def test_a_near_spare_that_the_job_cannot_use_does_not_count(why):
    model = repaired("a1 a2 a3 b1", "a3", 2, 1)
    model.machines["a2"] = replace(model.machines["a2"], cordoned=why == "cordoned")
    bring_back(model, "a3")
    train(model, "a1 b1", drained="a2" * (why == "drained"))
    model.settle().pod("job")
    assert model.settle().nodes("job") == ["a1", "a3", "b1"]


def test_a_node_on_which_no_pod_can_start_costs_the_job_its_spare_once_a_day(model):
    evictions = 0
    for _ in range(30):
        model.now += 3600
        model.pods = {uid: replace(pod, ran=pod.stage is PodStage.BOUND) for uid, pod in model.pods.items()}
        train(model, "a1 b1")
        if len(model.settle().of("job")) < 3:
            evictions += 1
            for _ in range(2):  # the second replacement goes far again
                model.pod("job")
                model.settle(unbindable=["a2"]).now += 10
                model.settle()
    assert evictions == 2


def test_a_spare_that_begins_to_train_before_a_budget_allows_its_eviction_stays(model):
    train(model, "a1 b1")
    assert model.transact(next(decide(model.world()))[1].txn)
    assert next(decide(model.world()), None) is None and "c1" in model.world().taken
    train(model, "a1 c1", sealed_in=1)
    assert model.transact(next(decide(model.world()))[1].txn)
    assert not list(pod_actions(model.world().gangs[0])) and model.world().taken == {"a1", "b1", "c1"}
