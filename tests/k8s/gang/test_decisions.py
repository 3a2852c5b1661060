"""The decisions alone, on a model of the cluster and the store."""

import itertools
import random
from dataclasses import replace as changed

import pytest
from msgspec.structs import replace

from phalanx_launcher.cli.main import run_operator
from phalanx_launcher.config.gang_api import CLAIM_LABEL, NODE_ANNOTATION
from phalanx_launcher.k8s.gang import objects
from phalanx_launcher.k8s.gang.allocation import QUEUE, Queue, keys_of, read_claim
from phalanx_launcher.k8s.gang.controller import Controller
from phalanx_launcher.k8s.gang.decide import Pin, Release, decide, pod_actions
from phalanx_launcher.k8s.gang.jobs import is_its_own
from phalanx_launcher.k8s.gang.model import (
    ClaimSpec,
    GangClaim,
    GangRequest,
    JobProgress,
    KubeNode,
    Load,
    Needs,
    Pod,
    PodStage,
    Policy,
    PolicySpec,
    Requirement,
    Size,
    SpareReserve,
    Taint,
    Term,
    Toleration,
)
from phalanx_launcher.k8s.gang.nodes import NodeInventory, objection
from phalanx_launcher.k8s.gang.placement import choose, shortfall
from phalanx_launcher.k8s.gang.status import status_of
from phalanx_launcher.k8s.gang.world import World
from phalanx_train.errors import UsageError
from phalanx_train.planner import Layout, Placement
from phalanx_train.protocol.keys import CLAIMS, Keys
from phalanx_train.protocol.records import Job, Peer, Spec, decode, encode
from phalanx_train.protocol.upkeep import upkeep
from phalanx_train.protocol.view import Deserted, RecordCache, Seen
from phalanx_train.store.types import Change, Put
from phalanx_train.topology import Node, Tree

GPUS = (("gpu", 8),)
LIVE = PodStage.WAITING, PodStage.PINNED, PodStage.BOUND


class Model:
    """A cluster and a store. Node a1 is in rack a. Every decision is made afresh, as by a controller just started."""

    def __init__(self, nodes, **policy):
        self.machines = {name: KubeNode(name, {"rack": name[0]}, dict(GPUS)) for name in nodes.split()}
        self.policies = {"racks": Policy("racks", PolicySpec(("rack",), **policy))}
        self.claims, self.pods, self.stuck, self.store = {}, {}, {}, {}
        self.known = {}  # further fields of the world
        self.loads = []  # besides those of `pods`
        self.revision, self.now, self.serial = 1, 0.0, itertools.count()

    def claim(self, name, most, least=None, spares=0, pods=None):
        spec = ClaimSpec(Size(least or most, most), spares, policy="racks", bind_timeout_seconds=10)
        self.claims[name] = GangClaim(f"uid-{name}", "ns", name, "1", f"{next(self.serial):09}", spec)
        for _ in range(most + spares if pods is None else pods):
            self.pod(name)

    def pod(self, claim):
        uid = f"{claim}-{next(self.serial)}"
        self.pods[uid] = Pod(uid, "ns", uid, "1", claim, PodStage.WAITING, Needs(GPUS), job_id=claim)

    def of(self, claim):
        return [pod for pod in self.pods.values() if pod.claim == claim and pod.stage in LIVE]

    def nodes(self, claim):
        return sorted(pod.node for pod in self.of(claim) if pod.node)

    def lose(self, *nodes):
        self.pods = {uid: pod for uid, pod in self.pods.items() if pod.node not in nodes}
        for node in nodes:
            del self.machines[node]

    def end(self, claim):
        self.claims.pop(claim)
        self.pods = {uid: pod for uid, pod in self.pods.items() if pod.claim != claim}

    def world(self):
        owners = {key: Seen(read_claim(key, v), at) for key, (v, at) in self.store.items() if CLAIMS.holds(key)}
        value, at = self.store.get(QUEUE, (b"{}", 0))
        pods = list(self.pods.values())
        loads = self.loads + [
            Load(pod.node, GPUS, False, pod.uid, pod.stage is PodStage.PINNED)
            for pod in pods
            if pod.node and not (pod.failed and pod.stage is PodStage.OVER)
        ]
        fleet, claims, queue = (
            NodeInventory(self.machines.values()),
            list(self.claims.values()),
            decode(QUEUE, value, Queue),
        )
        known = owners, self.revision, Seen(queue, at), dict(self.stuck), self.now
        return World(fleet, claims, pods, loads, dict(self.policies), *known, **self.known)

    def transact(self, txn):
        for guard in txn.guards:
            found = [at for key, (_, at) in self.store.items() if guard.span.holds(key)] or [0]
            if not all(at == guard.revision if guard.test == "EQUAL" else at < guard.revision for at in found):
                return False
        self.revision += 1
        for write in txn.writes:
            if isinstance(write, Put):
                self.store[write.key] = write.value, self.revision
            else:
                self.store = {key: entry for key, entry in self.store.items() if not write.span.holds(key)}
        return True

    def run(self, pod_action, unbindable=()):
        """As the API server and the scheduler would."""
        pod = pod_action.pod
        if not isinstance(pod_action, Pin):
            self.pods.pop(pod.uid, None)
        elif self.pods.get(pod.uid) == pod and pod_action.node in unbindable:
            self.pods[pod.uid] = replace(pod, stage=PodStage.PINNED, node=pod_action.node, unschedulable="no")
            self.stuck[pod.uid] = self.now
        elif self.pods.get(pod.uid) == pod:
            self.pods[pod.uid] = replace(pod, stage=PodStage.BOUND, node=pod_action.node)

    def settle(self, unbindable=()):
        for _ in range(200):
            for gang in self.world().gangs:
                for pod_action in pod_actions(gang):
                    self.run(pod_action, unbindable)
            if not (found := next(decide(self.world()), None)):
                return self
            assert self.transact(found[1].txn)
        raise AssertionError("the decisions do not come to an end")

    def status(self, name):
        return status_of(self.world(), self.claims[name], "")

    def phase(self, name):
        return self.status(name).phase

    def message(self, name):
        return self.status(name).conditions[0].message


def test_a_gang_is_passed_eight_times_and_no_more_and_impossible_ones_hold_nobody_up():
    model = Model("a1 a2 a3")
    model.claim("impossible", 4)
    model.claim("incomplete", 3, pods=2)
    model.claim("long", 1)
    model.settle().claim("large", 3)
    for turn in range(8):
        model.claim(f"small{turn}", 1)
        assert model.settle().nodes(f"small{turn}")
        model.end(f"small{turn}")
    model.claim("ninth", 1)
    assert not model.settle().nodes("ninth") and model.phase("ninth") == "Queued"
    model.end("long")
    assert len(model.settle().nodes("large")) == 3
    model.end("large")
    assert model.settle().nodes("ninth")
    assert QUEUE not in model.store


@pytest.mark.parametrize("waits_for", ["another pool", "a pod that is no gang's"])
def test_a_claim_holds_up_none_whose_waiting_would_not_help_it(waits_for):
    model = Model("a1 a2 b1")
    model.claim("long", 1)
    model.claim("large", 2 if waits_for == "another pool" else 3)
    if waits_for == "another pool":
        model.pods = {uid: replace(pod, needs=Needs(GPUS, (("rack", "a"),))) for uid, pod in model.pods.items()}
    else:
        model.loads = [Load("a2", GPUS)]
    model.store[QUEUE] = encode(Queue(overtaken={"uid-large": 7})), 1
    for turn in range(10):
        model.settle().claim("small", 1)
        (pod,) = model.of("small")
        model.pods[pod.uid] = replace(pod, needs=Needs(GPUS, (("rack", "b"),)))
        assert model.settle().nodes("small") == ["b1"], turn
        model.end("small")
    assert model.phase("large") == "Queued"


@pytest.mark.parametrize(
    ("launch", "exit_code", "released"), [("job", 0, 1), ("job", 1, 1), ("job", 75, 0), ("job", None, 0), ("old", 0, 0)]
)
@pytest.mark.parametrize("lost", [["a1"], ["a1", "a2"]])
def test_a_replacement_with_no_node_is_let_go_once_its_job_has_a_verdict(lost, launch, exit_code, released):
    model = Model("a1 a2")
    model.claim("job", 1, spares=1)
    model.settle().lose(*lost)
    model.pod("job")
    model.settle().claims["job"] = replace(
        model.claims["job"], progress=JobProgress(launch=launch, exit_code=exit_code)
    )
    assert [type(pod_action) for pod_action in pod_actions(model.world().gangs[0])] == released * [Release]


@pytest.mark.parametrize(("job_id", "nodes"), [("job", ["a2", "a3", "a4"]), ("an earlier attempt", [])])
def test_a_job_that_has_run_is_readmitted_without_the_pod_that_stays_terminating(job_id, nodes):
    model = Model("a1 a2 a3 a4")
    model.claim("job", 4, least=2)
    (dead,) = (pod for pod in model.settle().of("job") if pod.node == "a1")
    model.lose("a1")
    model.pods = {dead.uid: replace(dead, stage=PodStage.OVER, ran=True, job_id=job_id)}
    model.settle().pod("job")
    assert not model.settle().store
    model.pod("job")
    model.pod("job")
    assert model.settle().nodes("job") == nodes


def annotated(name, node, status=None, **spec):
    metadata = {"uid": name, "namespace": "ns", "name": name, "resourceVersion": "1"}
    metadata |= {"labels": {CLAIM_LABEL: "other"}, "annotations": {NODE_ANNOTATION: node}}
    spec |= {"containers": [{"resources": {"requests": {"gpu": "8m"}}}]}
    return objects.pod_info({"metadata": metadata, "spec": spec, "status": status or {}})


def test_a_pod_that_only_says_that_it_is_pinned_holds_no_node():
    model, tenant = Model("a1"), annotated("pod", "a1")
    model.claim("other", 1, pods=0)
    model.pods["pod"], model.loads = tenant.pod, [tenant.load]
    model.claim("job", 1)
    assert model.settle().world().gangs[1].allocation.record.nodes == ("a1",)


def test_bound_pods_are_adopted_as_they_come_up_to_the_claims_size():
    model = Model("a1 a2 a3")
    model.claim("other", 2, pods=0)
    for node, taken in ("a1", {"a1"}), ("a2", {"a1", "a2"}), ("a3", {"a1", "a2"}):
        model.pods[node] = annotated(node, node, nodeName=node).pod
        assert model.settle().world().taken == taken
    model.store.clear()
    assert model.settle().world().taken == {"a1", "a2"}


def test_records_that_cannot_be_read_are_warned_of_and_keep_their_nodes_and_stop_no_other_gang(caplog):
    model, controller = Model("a1 a2 a3"), Controller(None, None, 1)
    model.claim("newer", 1)
    model.claim("job", 1)
    newer = b'{"format": 2, "nodes": ["a1"]}'
    records = {keys_of("uid-newer").claim: newer, Keys("junk").claim: b"x?", QUEUE: newer}
    controller._apply([Change(key, value, 1) for key, value in records.items()])
    assert all(key in caplog.text for key in records)
    world = changed(model.world(), owners=controller._owners)
    assert [decision.says for _, decision in decide(world)] == ["Admit: ns/job gets a2"]


def test_a_gang_whose_image_does_not_come_says_so_and_at_last_gives_its_nodes_back():
    def stalled(reason):
        status = {"phase": "Pending", "containerStatuses": [{"state": {"waiting": {"reason": reason}}}]}
        return annotated("pod", "a1", status, nodeName="a1").pod.stalled

    assert not stalled("ContainerCreating")
    model = Model("a1")
    model.claim("job", 1)
    (pod,) = model.settle().of("job")
    model.pods[pod.uid], model.stuck[pod.uid], model.now = replace(pod, stalled=stalled("ImagePullBackOff")), 0, 99
    assert (model.settle().nodes("job"), model.phase("job")) == (["a1"], "Degraded")
    model.now = 100
    assert (model.settle().nodes("job"), model.store) == ([], {})


@pytest.mark.parametrize(
    ("launch", "agent", "shown"),
    [("job", "x", True), ("", "job-1.job-1@a1", True), ("other", "job-1.0123abcd@a1", False), ("", "a1", False)],
)
def test_a_claim_shows_only_the_job_of_its_own_pods(launch, agent, shown):
    model = Model("a1")
    model.claim("job", 1)
    job = Job(run=1, key="", spec=Spec("", 1, 1, launch=launch), epoch=1, members=(Peer(agent, "", "", 0, 1),))
    assert is_its_own(model.world().gangs[0], job) == shown
    model.pods.clear()
    assert not is_its_own(model.world().gangs[0], job)


def test_reserves_are_kept_from_new_gangs_and_given_to_replacements():
    model = Model("a1 a2 a3 b1 b2 b3", spares=(SpareReserve("rack", 1),))
    for name, size in ("one", 2), ("two", 2), ("three", 1):
        model.claim(name, size)
    assert (model.settle().nodes("two"), model.nodes("three")) == (["b1", "b2"], [])
    model.lose("b1")
    model.pod("two")
    assert model.settle().nodes("two") == ["b2", "b3"]


def test_a_replacement_stays_within_the_alignment_even_once_the_policy_has_gone():
    model = Model("a1 a2 b1", alignment="rack")
    model.claim("job", 2, least=1)
    model.settle().lose("a1")
    model.policies.clear()
    model.pod("job")
    assert (model.settle().nodes("job"), model.phase("job")) == (["a2"], "Degraded")
    model.machines["a3"] = KubeNode("a3", {"rack": "a"}, dict(GPUS))
    assert (model.settle().nodes("job"), model.phase("job")) == (["a2", "a3"], "Placed")


def test_a_freed_node_goes_to_a_replacement_before_an_older_claim():
    model = Model("a1 a2 a3")
    model.claim("older", 1, pods=0)
    model.claim("job", 2)
    model.claim("other", 1)
    model.settle().lose(model.nodes("job")[0])
    model.pod("older")
    model.pod("job")
    model.settle().end("other")
    assert (len(model.settle().nodes("job")), model.nodes("older")) == (2, [])


def test_the_admission_of_a_deleted_claim_is_finished_before_its_nodes_are_freed():
    model = Model("a1 a2")
    model.claim("job", 2)
    model.transact(next(decide(model.world()))[1].txn)
    del model.claims["job"]
    assert not list(decide(model.world()))
    assert (model.settle().nodes("job"), model.store) == (["a1", "a2"], {})


def test_a_jobs_engine_sees_a_gangs_nodes_as_taken_and_cannot_free_them():
    model = Model("a1")
    model.claim("job", 1)
    record_cache = RecordCache(Keys("other"))
    records = {
        record_cache.keys.job: (encode(Job(run=1, key="", spec=Spec("", 1, 1), epoch=0)), 1)
    } | model.settle().store
    record_cache.apply([Change(key, *entry) for key, entry in records.items()], 0)
    view = record_cache.view(0, deserted=(Deserted(keys_of("uid-job"), None),))
    assert view.taken == {"a1"}
    assert upkeep(view).says.startswith("Free") and not model.transact(upkeep(view).txn)


def test_of_two_replicas_that_give_one_node_to_different_gangs_only_one_commits():
    model = Model("a1")
    model.claim("one", 1)
    model.claim("two", 1)
    views = [changed(model.world(), claims=[claim]) for claim in model.claims.values()]
    assert [model.transact(next(decide(view))[1].txn) for view in views] == [True, False]


def test_a_claim_that_grows_gets_the_nearest_nodes_for_its_new_pods():
    model = Model("a1 b1 b2 b3")
    model.claim("job", 2)
    model.settle().claims["job"] = replace(model.claims["job"], spec=ClaimSpec(Size(2, 2), 1, policy="racks"))
    model.pod("job")
    assert model.settle().nodes("job") == ["b1", "b2", "b3"]


@pytest.mark.parametrize(("least", "left"), [(1, ["a2"]), (2, [])])
def test_an_unbindable_pod_takes_its_gang_with_it_only_if_the_job_cannot_start(least, left):
    model = Model("a1 a2")
    model.claim("job", 2, least=least)
    model.settle(["a1"]).now = 9
    assert model.settle().nodes("job") == ["a1", "a2"]
    model.now = 10
    model.settle().pod("job")
    assert model.settle().nodes("job") == ["a2"]
    model.now = 20
    assert (model.settle().nodes("job"), bool(model.store)) == (left, bool(left))
    model.now = 60
    assert model.settle().nodes("job") == ["a1", "a2"] * len(left)  # the node is tried again


@pytest.mark.parametrize("seed", range(25))
def test_replicas_that_pause_at_any_point_never_give_a_node_twice_or_admit_part_of_a_gang(seed):
    draw, model = random.Random(seed), Model("a1 a2 a3 b1 b2 b3 c1 c2")
    delayed, admitted = [], 0  # what paused replicas have decided, and have yet to send
    for step in range(150):
        world, chance = model.world(), draw.random()
        if chance < 0.15 and len(model.claims) < 5:
            model.claim(f"job{step}", most := draw.randint(1, 4), draw.randint(1, most), draw.randint(0, 1))
        elif chance < 0.2 and model.claims:
            draw.choice([model.end, model.claims.pop])(draw.choice(sorted(model.claims)))
        elif chance < 0.3 and model.pods:
            pod = model.pods.pop(draw.choice(sorted(model.pods)))
            model.pod(pod.claim)
        elif chance < 0.35:
            node = model.machines[draw.choice(sorted(model.machines))]
            model.machines[node.name] = replace(node, cordoned=not node.cordoned and draw.random() < 0.5)
        elif chance < 0.55:
            delayed += [decision for _, decision in decide(world)]
            delayed += [pod_action for gang in world.gangs for pod_action in pod_actions(gang)]
        for _ in range(min(len(delayed), draw.randint(0, 2))):
            if not hasattr(act := delayed.pop(draw.randrange(len(delayed))), "txn"):
                model.run(act)
            elif model.transact(act.txn) and act.says.startswith("Admit"):
                allocation = read_claim(act.txn.writes[0].key, act.txn.writes[0].value)
                assert (
                    len({seat.pod for seat in allocation.seats}) == len(set(allocation.nodes)) == allocation.want.size
                )
                admitted += 1
        owned = [node for seen in model.world().owners.values() for node in seen.record.nodes]
        used = [pod.node for pod in model.pods.values() if pod.node]
        assert len(owned) == len(set(owned)) and len(used) == len(set(used))
    assert admitted

    model.machines = {name: replace(machine, cordoned=False) for name, machine in model.machines.items()}
    model.pods = {uid: pod for uid, pod in model.pods.items() if pod.claim in model.claims}
    while model.settle().claims:
        model.end(next(name for name in model.claims if model.nodes(name)))
    assert model.store.keys() <= {QUEUE}


@pytest.mark.parametrize("seed", range(10))
def test_the_members_get_the_lowest_level_that_any_lawful_choice_of_nodes_has(seed):
    draw = random.Random(seed)
    for _ in range(30):
        paths = [(draw.choice("pq"), draw.choice("ab")) for _ in range(8)]
        cliques = ["".join(path) if draw.random() < 0.7 else None for path in paths]
        tree = Tree(Node(f"n{index}", path=paths[index], nvlink=cliques[index]) for index in range(8))
        free, block = draw.sample(sorted(tree.nodes), 7), draw.choice([1, 1, 2])
        most, reserves = block * draw.randint(1, 2), ((draw.randint(1, 2), draw.randint(0, 1)),)
        want = GangRequest(
            most, most, draw.randint(0, 2), Layout(1, block), ("pod", "rack"), draw.randint(0, 2), reserves
        )
        options = [
            (tree.span(members).level, tree.span(nodes).level)
            for nodes in itertools.combinations(free, want.size)
            for members in itertools.combinations(nodes, most)
            if is_lawful(tree, free, want, members, nodes)
        ]
        if not (chosen := choose(tree, free, want)):
            assert not options and shortfall(tree, free, want)
            continue
        nodes = tuple(node.name for node in chosen)
        assert len(set(nodes) & set(free)) == want.size and is_lawful(tree, free, want, nodes[:most], nodes)
        if most > 1:  # one node is at the same level anywhere
            assert (Placement(tree, nodes[:most]).level, tree.span(nodes).level) == min(options)


def is_lawful(tree, free, want, members, nodes):
    ((depth, kept),) = want.reserves
    left = [tree.nodes[node].path[:depth] for node in free if node not in nodes]
    cliques = [tree.nodes[node].nvlink for node in members]
    return (
        len({tree.nodes[node].path[: want.depth] for node in nodes}) == 1
        and all(left.count(tree.nodes[node].path[:depth]) >= kept for node in nodes)
        and (want.layout.block == 1 or all(each and cliques.count(each) % 2 == 0 for each in cliques))
    )


def expression(*requirement):
    return Needs(terms=(Term((Requirement(*requirement),)),))


@pytest.mark.parametrize(
    ("needs", "fits"),
    [
        (Needs(selector=(("size", "4"),)), True),
        (Needs(selector=(("size", "4"), ("absent", ""))), False),
        (expression("size", "In", ("3", "4")), True),
        (expression("absent", "NotIn", ("4",)), True),
        (expression("absent", "Exists"), False),
        (expression("size", "DoesNotExist"), False),
        (expression("size", "Gt", ("4",)), False),
        (expression("size", "Lt", ("10",)), True),
        (expression("word", "Gt", ("1",)), False),
        (Needs(terms=(Term(),)), False),
        (Needs(terms=(Term(), Term(match_fields=(Requirement("metadata.name", "In", ("n",)),)))), True),
        (Needs((("gpu", 6),)), True),
        (Needs((("gpu", 7),)), False),
        (Needs((("nic", 1),)), False),
    ],
)
def test_selectors_and_requests(needs, fits):
    assert (not objection(KubeNode("n", {"size": "4", "word": "x"}, dict(GPUS)), needs, {"gpu": 2})) == fits


@pytest.mark.parametrize(
    ("toleration", "fits"),
    [
        (Toleration(operator="Exists"), True),
        (Toleration("k", value="v"), True),
        (Toleration("k"), False),
        (Toleration("other", "Exists"), False),
        (Toleration("k", "Exists", effect="NoExecute"), False),
    ],
)
def test_tolerations(toleration, fits):
    machine = KubeNode("n", {}, {}, (Taint("soft", effect="PreferNoSchedule"), Taint("k", "v", "NoSchedule")))
    assert (not objection(machine, Needs(tolerations=(toleration,)), {})) == fits


def test_a_pod_holds_the_most_that_it_runs_at_once():
    def cpu(quantity, **more):
        return {"resources": {"requests": {"cpu": quantity}}} | more

    def held(metadata=None, status=None, **spec):
        spec = {"nodeName": "n", "containers": [cpu("1"), cpu("500m")]} | spec
        tenant = objects.pod_info({"metadata": metadata or {}, "spec": spec, "status": status or {}})
        return tenant and dict(tenant.load.requests)["cpu"]

    sidecar = cpu("2", restartPolicy="Always")
    assert held(initContainers=[cpu("3"), sidecar]) == 3500
    assert held(initContainers=[sidecar, cpu("3")], overhead={"cpu": "100m"}) == 5100
    assert held(**cpu("9")) == 9000
    assert held({"deletionTimestamp": "now"}) == 1500
    assert held(status={"phase": "Failed"}) is None


def test_what_daemons_hold_makes_a_claim_impossible_and_what_others_hold_makes_it_wait():
    model = Model("a1")
    model.claim("job", 1)
    for daemon, phase in (True, "Impossible"), (False, "Queued"):
        world = changed(model.world(), loads=[Load("a1", (("gpu", 1),), daemon)])
        assert status_of(world, model.claims["job"], "").phase == phase


def test_without_a_policy_known_labels_make_the_tree_and_odd_ones_spoil_nothing():
    gke = {"cloud.google.com/gce-topology-block": "b", "nvidia.com/gpu.clique": "c", "nvidia.com/gpu.count": "many"}
    deep = {f"fabric.topograph.run/tier-{tier}": "x" for tier in range(40)}
    tree = NodeInventory([KubeNode("gke", gke, {}), KubeNode("deep", deep, {})]).tree(())
    assert {name: str(home) for name, home in tree.home.items()} == {"gke": "b/nvlink:c", "deep": "the cluster"}


def test_a_claim_older_than_its_schema_is_invalid():
    model = Model("a1")
    metadata = {"uid": "u", "namespace": "ns", "name": "job", "resourceVersion": "1", "creationTimestamp": ""}
    for spec in {"nodes": "two"}, {"nodes": {"min": 1, "max": 1}, "tp": 0}, {}, None:
        model.claims["job"] = objects.claim({"metadata": metadata | {"generation": 1}, "spec": spec})
        assert model.settle().phase("job") == "Invalid"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], "give --rdzv-endpoint"),
        (["--rdzv-endpoint=127.0.0.1:1"], "give --rdzv-endpoint"),
        (["--rdzv-endpoint=etcd://127.0.0.1:1"], "give --kubeconfig"),
        (["--rdzv-endpoint=etcd://127.0.0.1:1", f"--kubeconfig={__file__}"], "cannot use"),
    ],
)
def test_the_command_assumes_no_address(monkeypatch, flags, words):
    for variable in ("KUBECONFIG", "KUBERNETES_SERVICE_HOST", "PET_RDZV_ENDPOINT"):
        monkeypatch.delenv(variable, raising=False)
    with pytest.raises(UsageError, match=words):
        run_operator(["k8s", "controller", *flags])
