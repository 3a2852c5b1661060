"""Pods that never get their containers, and Nodes on which pods keep failing."""

import pytest
from msgspec.structs import replace

from phalanx_launcher.k8s.gang.controller import Controller
from phalanx_launcher.k8s.gang.model import PodStage
from phalanx_launcher.k8s.gang.objects import PodInfo
from tests.k8s.gang.test_decisions import Model, annotated

RUNNING = {"running": {}}


def waiting(reason):
    return {"waiting": {"reason": reason}}


def on(model, node):
    (pod,) = (pod for pod in model.pods.values() if pod.node == node and pod.stage is not PodStage.OVER)
    return pod


def change(model, node, **fields):
    pod = on(model, node)
    model.pods[pod.uid] = replace(pod, **fields)
    return pod


def fail(model, *nodes):
    """As the Job controller does: the pods stay, and others are made."""
    pods = [change(model, node, stage=PodStage.OVER, ran=True, failed=True) for node in nodes]
    model.settle()
    for pod in pods:
        model.pod(pod.claim)
    return model.settle()


@pytest.mark.parametrize(
    ("init", "sidecar", "main", "creating"),
    [
        (None, False, waiting("ContainerCreating"), True),
        (waiting("PodInitializing"), False, waiting("PodInitializing"), True),
        (RUNNING, False, waiting("PodInitializing"), False),
        (RUNNING, True, waiting("PodInitializing"), True),
        ({"terminated": {}}, False, waiting("PodInitializing"), True),
        (None, False, waiting("ImagePullBackOff"), False),
    ],
)
def test_a_pod_is_being_created_unless_an_init_container_is_at_work(init, sidecar, main, creating):
    status = {"phase": "Pending", "containerStatuses": [{"state": main}]}
    status["initContainerStatuses"] = [{"name": "init", "state": init}] if init else []
    containers = [{"name": "init", "restartPolicy": "Always" if sidecar else None}]
    assert annotated("pod", "a1", status, nodeName="a1", initContainers=containers).pod.creating == creating


def test_a_pod_stuck_in_creation_is_given_time_for_a_long_pull_and_then_it_alone_is_replaced():
    model = Model("a1 a2 a3")
    model.claim("job", 2)
    stuck, other = change(model.settle(), "a1", creating=True), on(model, "a2")
    model.known["creating_since"], model.now = {stuck.uid: 0}, 1799
    assert model.settle().nodes("job") == ["a1", "a2"]
    assert "still being created on a1" in model.message("job")
    model.now = 1800
    assert model.settle().of("job") == [other]
    model.now = 1820  # past the time in which a gang that has not started gives all its nodes back
    model.settle().pod("job")
    assert (model.settle().nodes("job"), on(model, "a2")) == (["a2", "a3"], other)


def test_a_claim_sets_its_own_time_for_creation():
    model = Model("a1")
    model.claim("job", 1)
    model.known["creating_since"] = {change(model.settle(), "a1", creating=True).uid: 0}
    model.claims["job"] = replace(
        model.claims["job"], spec=replace(model.claims["job"].spec, create_timeout_seconds=7200)
    )
    model.settle().now = 7199
    assert model.settle().nodes("job")
    model.now = 7200
    assert not model.settle().nodes("job")


def test_a_long_pull_does_not_count_against_one_failure_and_failures_do_not_restart_its_clock(monkeypatch):
    controller, pod = Controller(None, None, 1), annotated("pod", "a1", nodeName="a1").pod

    def clocks(now, **fields):
        monkeypatch.setattr("time.time", lambda: now)
        controller._pods.items = {"pod": PodInfo(None, replace(pod, **fields))}
        world = controller._world()
        return world.creating_since.get("pod"), world.stuck_since.get("pod")

    assert clocks(1, creating=True) == (1, None)
    assert clocks(2, stalled="ErrImagePull") == (1, 2)
    assert clocks(3, creating=True) == (1, None)
    assert clocks(4) == (None, None)


@pytest.mark.parametrize(
    ("status", "failed"),
    [
        ({"phase": "Failed"}, True),
        ({"phase": "Succeeded"}, False),
        ({"phase": "Running", "containerStatuses": [{"restartCount": 0}]}, False),
        ({"phase": "Running", "containerStatuses": [{"restartCount": 1}]}, True),
        ({"phase": "Failed", "conditions": [{"type": "DisruptionTarget", "status": "True"}]}, False),
    ],
)
def test_only_a_pods_own_failure_counts_against_its_node(status, failed):
    assert annotated("pod", "a1", status, nodeName="a1").pod.failed == failed


@pytest.mark.parametrize("size", [1, 2])
def test_a_replacement_goes_back_once_and_then_elsewhere(size):
    model = Model("a1 a2 a3")
    model.claim("job", size)
    before = model.settle().nodes("job")
    assert fail(model, "a1").nodes("job") == before
    after = fail(model, "a1").nodes("job")
    assert len(after) == size and "a1" not in after and model.world().taken == set(after)


@pytest.mark.parametrize("size", [1, 2])
def test_a_replacement_with_nowhere_else_to_go_goes_back(size):
    model = Model("a1 a2" if size == 1 else "a1 a2 b1", alignment="rack")
    model.claim("job", size)
    before = model.settle().nodes("job")
    if size == 1:
        del model.machines["a2"]
    assert fail(fail(fail(model, "a1"), "a1"), "a1").nodes("job") == before


def test_a_failing_node_is_used_when_the_only_other_is_needed_too():
    model = Model("a1 a2 a3 a4")
    model.claim("job", 3)
    fail(model.settle(), "a1").lose("a2")
    model.pod("job")
    change(model, "a1", stage=PodStage.OVER, failed=True)
    model.pod("job")
    assert model.settle().nodes("job") == ["a1", "a3", "a4"]
