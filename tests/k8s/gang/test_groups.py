"""The decisions for a LeaderWorkerSet's groups, on a model of the cluster and the store."""

import random
import types

import pytest
from msgspec.structs import replace

from phalanx_launcher.config.gang_api import CLAIM_LABEL, GATE, LWS_PREFIX
from phalanx_launcher.k8s.gang import objects
from phalanx_launcher.k8s.gang.allocation import QUEUE
from phalanx_launcher.k8s.gang.api_server import Claims
from phalanx_launcher.k8s.gang.controller import Controller
from phalanx_launcher.k8s.gang.decide import decide, pod_actions
from phalanx_launcher.k8s.gang.model import ClaimSpec, GangClaim, LeaderWorkerSet, Needs, PodStage, Size, SpareReserve
from tests.k8s.gang.leader_worker_sets import pod_of
from tests.k8s.gang.test_decisions import GPUS, Model

TEMPLATE = {
    "metadata": {"labels": {CLAIM_LABEL: "serve"}, "namespace": "ns", "resourceVersion": "1"},
    "spec": {"containers": [], "schedulingGates": [{"name": GATE}]},
}


def manifest(group, index, size=2, revision="one", owner="serve"):
    spec = {"leaderWorkerTemplate": {"size": size, "workerTemplate": TEMPLATE}}
    return pod_of({"metadata": {"name": owner}, "spec": spec}, group, index, revision)


class Serving(Model):
    """With one LeaderWorkerSet, whose groups must each be in a rack unless `alignment` says otherwise."""

    def __init__(self, nodes, groups=1, size=2, spec=None, **policy):
        super().__init__(nodes, **{"alignment": "rack"} | policy)
        spec = ClaimSpec(leader_worker_set="serve", policy="racks", bind_timeout_seconds=10, **spec or {})
        self.size, self.claims["serve"] = size, GangClaim("uid-serve", "ns", "serve", "1", "1", spec)
        for group in range(groups):
            self.make(group)
        self.settle()

    def owner(self, **fields):
        self.known["sets"] = {("ns", "serve"): LeaderWorkerSet("ns", "serve", **fields)}

    def make(self, group, *indexes, **how):
        for index in indexes or range(self.size):
            pod = manifest(group, index, self.size, **how)
            pod["metadata"]["uid"] = uid = f"uid{next(self.serial)}"
            self.pods[uid] = replace(objects.pod_info(pod).pod, needs=Needs(GPUS))
        return self

    def group(self, group, *indexes):
        pods = (pod for pod in self.pods.values() if pod.role and pod.role.group == group)
        return sorted((pod for pod in pods if pod.role.index in indexes or not indexes), key=lambda pod: pod.role.index)

    def on(self, group):
        return [pod.node for pod in self.group(group)]

    def change(self, group, *indexes, **fields):
        self.pods |= {pod.uid: replace(pod, **fields) for pod in self.group(group, *indexes)}
        return self.settle()

    def delete(self, group, *indexes):
        for pod in self.group(group, *indexes):
            del self.pods[pod.uid]
        return self

    def restart(self, group, **how):
        return self.delete(group).settle().make(group, **how).settle()

    def wait(self, seconds):
        self.settle().now += seconds
        return self.settle()

    def cordon(self, node, cordoned=True):
        self.machines[node] = replace(self.machines[node], cordoned=cordoned)
        return self


def test_groups_that_share_a_claim_are_gangs_of_their_own():
    model = Serving("a1 a2 a3 b1 b2 b3", groups=3)
    assert [model.on(group) for group in range(3)] == [["a1", "a2"], ["b1", "b2"], ["", ""]]
    status = model.status("serve")
    assert (status.phase, status.pods, status.span, status.conditions[0].status) == ("Queued", "4/6", "a, b", "False")
    assert model.message("serve").startswith("2 of 3 groups are placed; group 2: no one rack has room")


def test_ranks_follow_the_order_of_the_nodes():
    nodes = [f"a{number}" for number in range(1, 13)]
    assert Serving(" ".join(nodes), size=12).on(0) == nodes


def test_a_restarted_group_has_its_nodes_back_before_an_older_claim():
    model = Serving("a1 a2")
    model.claim("older", 1)
    model.delete(0).wait(9).make(0, 0).settle()
    assert (model.on(0), model.nodes("older"), model.phase("serve")) == ([""], [], "Degraded")
    assert model.make(0, 1).settle().on(0) == ["a1", "a2"]


@pytest.mark.parametrize(
    ("others", "policy", "expected"),
    [
        ("a3 a4 a5 b1 b2", {}, ["a1", "a3"]),
        ("b1 b2", {}, ["b1", "b2"]),
        ("b1 b2", {"spares": (SpareReserve("rack", 1),)}, ["b1", "b2"]),
        ("b1", {}, ["", ""]),
        ("b1", {"alignment": ""}, ["a1", "b1"]),
        ("b1 c1 c2", {"alignment": ""}, ["c1", "c2"]),
    ],
)
def test_a_group_that_lost_a_node_keeps_the_rest_unless_it_must_move_or_would_be_wider(others, policy, expected):
    model = Serving("a1 a2 a9", **policy)
    model.machines |= Model(others).machines
    model.lose("a2", "a9")
    assert model.restart(0).on(0) == expected
    assert model.wait(10).world().taken == set(expected) - {""}


def test_a_group_whose_nodes_were_relabelled_is_not_put_back_across_racks():
    model = Serving("a1 a2")
    model.machines["a2"] = replace(model.machines["a2"], labels={"rack": "b"})
    assert model.restart(0).on(0) == ["", ""]


def test_one_worker_is_replaced_beside_the_others():
    model = Serving("a1 a2 a3 a4 b1 b2 b3 b4", size=3)
    leader = model.group(0, 0)
    model.lose("a2")
    assert model.settle().make(0, 1).settle().on(0) == ["a1", "a4", "a3"]
    assert model.group(0, 0) == leader


def test_workers_are_replaced_only_if_that_makes_the_group_whole():
    model = Serving("a1 a2 a3", size=3)
    assert model.delete(0, 1, 2).make(0, 2).settle().on(0) == ["a1", ""]
    assert model.make(0, 1).settle().on(0) == ["a1", "a2", "a3"]


def test_a_tp_block_is_mended_only_within_its_nvlink_domain():
    model = Serving("a1 a2 a3 a4", groups=0, spec={"workers_per_node": 4, "tp": 8})
    for node, clique in zip(model.machines, "xxyx", strict=True):
        model.machines[node] = replace(model.machines[node], labels={"rack": "a", "nvidia.com/gpu.clique": clique})
    model.make(0).settle().cordon("a4").lose("a2")
    assert model.make(0, 1).settle().on(0) == ["a1", ""]
    assert model.cordon("a4", False).settle().on(0) == ["a1", "a4"]


def test_a_group_whose_rack_has_no_node_for_a_worker_is_evicted_only_once_it_can_be_whole_elsewhere():
    model = Serving("a1 a2 b1 b2").cordon("b2")
    model.lose("a2")
    assert model.make(0, 1).wait(100).on(0) == ["a1", ""]
    assert not model.cordon("b2", False).settle().group(0, 0)
    assert model.restart(0).on(0) == ["b1", "b2"]


def test_a_group_that_never_started_holds_no_part_of_a_rack():
    model = Serving("a1 a2", groups=0)
    model.make(0).settle(["a2"]).wait(10).make(0, 1)
    assert model.wait(9).on(0) == ["a1", ""]
    assert not model.wait(1).group(0, 0)
    assert not model.wait(10).store


def test_a_new_leader_is_not_put_with_the_old_ones_workers():
    model = Serving("a1 a2 b1 b2")
    assert model.delete(0, 0).make(0, 0).settle().on(0) == ["", "a2"]
    model.lose("a2")
    assert model.make(0, 1).settle().on(0) == ["b1", "b2"]


def test_workers_that_outlive_their_leader_are_at_last_evicted_for_the_new_one():
    model = Serving("a1 a2")
    assert model.delete(0, 0).make(0, 0).wait(9).on(0) == ["", "a2"]
    assert not model.wait(1).group(0, 1)
    assert model.make(0, 1).settle().on(0) == ["a1", "a2"]


def test_a_group_whose_policy_has_gone_keeps_its_place_unless_its_size_changes():
    model = Serving("a1 a2")
    model.policies.clear()
    assert model.restart(0).on(0) == ["a1", "a2"]
    model.size = 3
    assert (model.restart(0).on(0), model.phase("serve")) == (["", "", ""], "Invalid")


def test_a_waiting_worker_of_another_revision_does_not_count():
    model = Serving("a1 a2", groups=0)
    assert model.make(0, 1).make(0, 0, revision="two").settle().on(0) == ["", ""]
    assert model.delete(0, 1).make(0, 1, revision="two").settle().on(0) == ["a1", "a2"]


@pytest.mark.parametrize("size", [1, 3])
def test_a_rolling_update_may_change_the_size_one_group_at_a_time(size):
    model = Serving("a1 a2 a3 b1 b2 b3", groups=2)
    model.size = size
    assert len(set(model.restart(1, revision="two").on(1)) - {""}) == size
    assert (model.on(0), model.status("serve").pods) == (["a1", "a2"], f"{2 + size}/{2 + size}")
    assert len(model.world().taken) == 2 + size


def test_a_group_that_is_scaled_away_frees_its_nodes_at_once_if_the_set_can_be_seen():
    model = Serving("a1 a2 b1 b2 c1 c2", groups=3)
    assert len(model.delete(2).wait(9).world().taken) == 6
    assert len(model.wait(1).world().taken) == 4
    model.owner(replicas=1)
    assert model.settle().on(1) == ["b1", "b2"]  # as with a rolling update's surge
    assert model.delete(1).settle().world().taken == {"a1", "a2"}


@pytest.mark.parametrize("ready", [True, False])
def test_a_group_keeps_its_nodes_through_a_long_grace_period_unless_the_node_is_dead(ready):
    model = Serving("a1 a2")
    model.machines["a2"] = replace(model.machines["a2"], ready=ready)
    model.delete(0, 0).change(0, stage=PodStage.OVER)
    assert bool(model.wait(600).store) == ready


@pytest.mark.parametrize(("apart", "expected"), [(1, ["a1", "a3"]), (86400, ["a1", "a2"])])
@pytest.mark.parametrize("whole", [True, False])
def test_a_group_leaves_the_node_on_which_its_containers_keep_failing(whole, apart, expected):
    def crash():
        model.change(0, 1, failed=True)
        return (model.restart(0) if whole else model.delete(0, 1).settle().make(0, 1).settle()).on(0)

    model = Serving("a1 a2 a3")
    assert crash() == ["a1", "a2"]
    model.wait(apart)
    assert crash() == expected
    model.lose("a3")
    assert crash() == ["a1", "a2"]


async def test_a_watch_that_still_shows_a_groups_old_pods_does_not_drive_the_new_ones_off_their_nodes():
    async def read(kind, *_, **__):
        return (model.claims if kind is Claims else {k: objects.PodInfo(None, v) for k, v in model.pods.items()}), ""

    async def transact(txn):
        return model.transact(txn)

    model = Serving("a1 a2 b1 b2")
    controller, stale = Controller(types.SimpleNamespace(read=read), None, 1), model.world()
    controller._store, controller._mirrors = types.SimpleNamespace(transact=transact), ()
    model.delete(0).make(0)
    assert await controller._commit(stale, stale.gangs[0])
    assert model.settle().on(0) == ["a1", "a2"]


def test_groups_are_adopted_apart_and_freed_with_their_claim():
    model = Serving("a1 a2 b1 b2", groups=2)
    model.store.clear()
    model.delete(1, 1).settle().make(1, 1)
    assert [gang.allocation.record.nodes for gang in model.settle().world().gangs] == [("a1", "a2"), ("b1", "b2")]
    del model.claims["serve"]
    assert not model.settle().store and len(model.nodes("serve")) == 4


@pytest.mark.parametrize(
    ("owner", "phase", "words"),
    [
        ({"leader_ready": True}, "Invalid", "startupPolicy to LeaderCreated"),
        ({"exclusive": True}, "Invalid", "remove its annotation"),
        ({}, "Gathering", "both templates need the label"),
        (None, "Gathering", "startupPolicy to LeaderCreated; remove its annotation"),
    ],
)
def test_a_leader_whose_workers_cannot_come_is_told_the_fix(owner, phase, words):
    model = Serving("a1 a2", groups=0)
    if owner is not None:
        model.owner(**owner)
    assert model.make(0, 0).settle().phase("serve") == phase and words in model.message("serve")
    model.size = 1
    assert model.restart(0).phase("serve") == "Placed"


def test_pods_and_claims_that_do_not_match_are_pointed_out():
    model = Serving("a1 a2", groups=0)
    assert model.make(0, owner="other").settle().on(0) == ["", ""]
    assert "no pod of LeaderWorkerSet serve" in model.message("serve") and "other-0-1" in model.message("serve")
    model.claims["serve"] = replace(model.claims["serve"], spec=ClaimSpec(Size(2, 2)))
    assert "set leaderWorkerSet to other" in model.make(1, owner="other").settle().message("serve")


@pytest.mark.parametrize("size", ["", "two", "-1", "²", "9" * 5000])
def test_a_pod_with_a_size_that_is_no_number_is_of_no_group(size):
    pod = manifest(0, 0)
    pod["metadata"] |= {"uid": "uid", "annotations": {f"{LWS_PREFIX}size": size}}
    assert objects.pod_info(pod).pod.role is None


@pytest.mark.parametrize("seed", range(10))
def test_whatever_befalls_groups_each_is_seated_whole_in_one_rack_and_no_node_is_given_twice(seed):
    draw, delayed = random.Random(seed), []
    model = Serving("a1 a2 a3 b1 b2 b3 c1 c2 c3", groups=3, size=draw.randint(1, 3))

    def missing(group):
        return sorted(set(range(model.size)) - {pod.role.index for pod in model.group(group)})

    for _ in range(200):
        world, chance, group = model.world(), draw.random(), draw.randrange(3)
        if chance < 0.1:
            model.delete(group, *draw.choice([(), (draw.randrange(model.size),)]))
        elif chance < 0.4 and missing(group):
            model.make(group, draw.choice(missing(group)))
        elif chance < 0.45:
            model.cordon(draw.choice(sorted(model.machines)), draw.random() < 0.6)
        elif chance < 0.55:
            model.now += 6
        else:
            delayed += [decision for _, decision in decide(world)]
            delayed += [action for gang in world.gangs for action in pod_actions(gang)]
        for _ in range(min(len(delayed), draw.randint(0, 4))):
            before, act = model.world().owners, delayed.pop(draw.randrange(len(delayed)))
            model.transact(act.txn) if hasattr(act, "txn") else model.run(act)
            for key, seen in model.world().owners.items():
                pods = {seat.pod for seat in seen.record.seats} - {""}
                earlier = {seat.pod for seat in before[key].record.seats} if key in before else set()
                assert pods <= earlier or len(pods) == model.size
        owned = [node for seen in model.world().owners.values() for node in seen.record.nodes]
        used = [pod.node for pod in model.pods.values() if pod.node]
        assert len(owned) == len(set(owned)) and len(used) == len(set(used)) and set(used) <= set(owned)
        assert all(len({node[0] for node in model.on(group) if node}) <= 1 for group in range(3))

    for node in model.machines:
        model.cordon(node, False)
    for _ in range(4):
        for group in filter(missing, range(3)):
            model.make(group, *missing(group))
        model.wait(10)
    assert model.status("serve").pods == f"{3 * model.size}/{3 * model.size}"
    model.pods.clear()
    assert model.wait(10).store.keys() <= {QUEUE}
