"""The example in k8s/inference, with the real API server and scheduler. The test makes and deletes its pods."""

import pytest
import yaml

from phalanx_launcher.config.gang_api import LWS_PREFIX
from tests.harness.machine import ROOT, eventually
from tests.k8s.gang.ground import BLOCK, RACK, SITE
from tests.k8s.gang.leader_worker_sets import pod_of


class Example:
    def __init__(self, site):
        self.site, self.path = site, f"/apis/leaderworkerset.x-k8s.io/v1/namespaces/{site.name}/leaderworkersets/serve"
        restricted = {"pod-security.kubernetes.io/enforce": "restricted"}
        site.ask("PATCH", f"/api/v1/namespaces/{site.name}", {"metadata": {"labels": restricted}})
        text = site.kube.kubectl("kustomize", ROOT / "k8s/inference").replace("one-rack", site.name)
        objects = list(yaml.safe_load_all(text.replace("example.com/block", BLOCK).replace("example.com/rack", RACK)))
        for each in objects:
            each["metadata"]["labels"] = {SITE: site.name}
        strictly = "--server-side", "--validate=strict", "--warnings-as-errors", f"--namespace={site.name}"
        site.kube.kubectl("apply", *strictly, "--filename=-", input=yaml.safe_dump_all(objects))

    def make(self, group, *indexes):
        for index in indexes:
            pod = pod_of(self.site.ask("GET", self.path), group, index)
            pod["spec"] |= {"serviceAccountName": "trainer", "nodeSelector": {SITE: self.site.name}}
            self.site.ask("POST", f"/api/v1/namespaces/{self.site.name}/pods", pod)

    def delete(self, group):
        self.site.delete_pod(f"serve-{group}-1")
        self.site.delete_pod(f"serve-{group}")


@pytest.fixture
def example(lws_crd, site):
    return Example(site)


def test_each_group_is_placed_and_repaired_whole_in_one_rack(site, example):
    site.add_nodes("a1 a2 b1 b2 b3 c1")
    example.make(0, 0, 1)
    example.make(1, 0)
    site.controller()
    site.reaches("serve", "Gathering", "1 of 2 groups are placed; group 1: 1 of 2 pods are here")
    assert site.pins("serve") == ["a1", "a2"]
    example.make(1, 1)
    assert site.bound("serve", 4) == ["a1", "a2", "b1", "b2"]

    site.add_nodes("c2")
    site.ask("DELETE", f"/api/v1/nodes/{site.node('a2')}")
    example.delete(0)
    site.reaches("serve", "Degraded", "group 0: 0 of 2 pods")
    example.make(0, 0, 1)
    assert site.bound("serve", 4) == ["b1", "b2", "c1", "c2"]
    status = site.reaches("serve", "Placed", "2 of 2 groups")
    assert (status["pods"], status["span"]) == ("4/4", "far/c, near/b")

    site.ask("PATCH", example.path, {"spec": {"replicas": 1}})
    example.delete(1)
    site.reaches("serve", "Placed", "1 of 1 groups")
    assert site.owned() == {"serve": ["c1", "c2"]}


@pytest.mark.campaign
def test_a_set_whose_groups_cannot_gather_is_told_what_to_change(site, example):
    site.add_nodes("a1 a2")
    exclusive = f"{LWS_PREFIX}exclusive-topology"
    site.ask("PATCH", example.path, {"spec": {"startupPolicy": "LeaderReady"}})
    example.make(0, 0)
    site.controller()
    site.reaches("serve", "Invalid", "set its startupPolicy to LeaderCreated")
    change = {"metadata": {"annotations": {exclusive: RACK}}, "spec": {"startupPolicy": "LeaderCreated"}}
    site.ask("PATCH", example.path, change)
    site.reaches("serve", "Invalid", f"remove its annotation {exclusive}")
    assert not site.pins("serve")
    site.ask("PATCH", example.path, {"metadata": {"annotations": None}})
    example.make(0, 1)
    assert site.bound("serve", 2) == ["a1", "a2"]


@pytest.mark.campaign
def test_a_pod_that_stays_in_container_creating_is_evicted_and_its_group_is_placed_again_without_its_node(
    site, example
):
    site.add_nodes("a1 a2 a3")
    site.kube.kubectl("patch", "gang/serve", "-n", site.name, "--type=merge", '-p={"spec":{"createTimeoutSeconds":1}}')
    example.make(0, 0, 1)
    site.controller()
    assert site.bound("serve", 2) == ["a1", "a2"]
    container = {"name": "server", "image": "server", "imageID": "", "ready": False, "restartCount": 0}
    status = {"containerStatuses": [container | {"state": {"waiting": {"reason": "ContainerCreating"}}}]}
    site.ask("PATCH", f"/api/v1/namespaces/{site.name}/pods/serve-0-1/status", {"status": status})
    eventually(lambda: any("gives up" in each[2] and "created" in each[2] for each in site.events("serve")), "an Event")
    assert ["deletionTimestamp" in pod["metadata"] for pod in site.pods("serve")] == [False, True]
    example.delete(0)
    example.make(0, 0, 1)
    assert site.bound("serve", 2) == ["a1", "a3"]
