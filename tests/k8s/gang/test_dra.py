"""Resources that DRA serves, which a Node need not list."""

import asyncio
import contextlib

import httpx2
import pytest
from msgspec.structs import replace

from phalanx_launcher.k8s.gang import objects
from phalanx_launcher.k8s.gang.api_server import DeviceClasses, OptionalReflector
from phalanx_launcher.k8s.gang.model import DEVICES, Load
from tests.harness.kube import Kube
from tests.harness.machine import TIMEOUT
from tests.k8s.gang.ground import GPU, Site, install
from tests.k8s.gang.test_decisions import Model


@pytest.mark.parametrize(
    ("dra", "listed", "others", "phase"),
    [
        (set(), {}, None, "Impossible"),
        ({"gpu"}, {}, None, "Placed"),
        ({"gpu"}, {"gpu": 0}, None, "Placed"),  # what a device plugin leaves behind
        ({"gpu"}, {"gpu": 4}, None, "Impossible"),
        ({"gpu"}, {}, "gpu", "Queued"),
        ({"gpu"}, {}, DEVICES, "Queued"),
    ],
)
def test_a_resource_that_a_device_class_names_is_counted_only_where_a_node_lists_it(dra, listed, others, phase):
    model = Model("a1")
    model.machines["a1"], model.known["dra"] = replace(model.machines["a1"], allocatable=listed), dra
    model.loads = [Load("a1", ((others, 1),))] if others else []
    model.claim("job", 1)
    assert model.settle().phase("job") == phase


def test_a_device_class_serves_the_name_that_it_gives_and_one_made_from_its_own():
    own = "deviceclass.resource.kubernetes.io/gpus"
    assert objects.device_class({"metadata": {"name": "gpus"}, "spec": {}}) == {own}
    assert objects.device_class({"metadata": {"name": "gpus"}, "spec": {"extendedResourceName": GPU}}) == {own, GPU}


@pytest.mark.parametrize(("code", "kept", "warns"), [(404, False, False), (403, True, True), (503, True, True)])
async def test_a_kind_that_cannot_be_listed_holds_nothing_up(caplog, code, kept, warns):
    class Refusing:
        async def read(self, *_):
            raise httpx2.HTTPStatusError("refused", request=None, response=httpx2.Response(code))

    changed = asyncio.Event()
    reflector = OptionalReflector(Refusing(), DeviceClasses, objects.device_class, changed.set)
    reflector.items = {"uid": "as last seen"}
    running = asyncio.create_task(reflector.run())
    await asyncio.wait_for(changed.wait(), TIMEOUT)
    running.cancel()
    assert (reflector.current, bool(reflector.items), "cannot follow" in caplog.text) == (True, kept, warns)


class KubeWithDra(Kube):
    def _start(self, name, **flags):
        super()._start(name, feature_gates="DRAExtendedResource=true", **flags)


@pytest.mark.k8s
@pytest.mark.campaign
def test_a_gang_gets_gpus_that_only_dra_serves_and_a_controller_that_may_not_look_still_works(gang_etcd, tmp_path):
    def resource(kind, name, **spec):
        return {"apiVersion": "resource.k8s.io/v1", "kind": kind, "metadata": {"name": name}, "spec": spec}

    with (
        KubeWithDra(tmp_path) as kube,
        contextlib.closing(Site(kube, install(kube), gang_etcd.endpoint, tmp_path)) as site,
    ):
        room, devices = {"cpu": "64", "pods": "10"}, [{"name": f"gpu-{index}"} for index in range(8)]
        for name in "a1", "a2":
            site.add_node(name, status={"capacity": room, "allocatable": room})
            pool = {"name": name, "generation": 1, "resourceSliceCount": 1}
            where = {"driver": "gpu.example.com", "nodeName": site.node(name)}
            kube.apply(resource("ResourceSlice", name, pool=pool, devices=devices, **where))
        site.add_gang("job", 2)
        controller = site.controller()
        site.reaches("job", "Impossible", f"2 short of {GPU}")
        kube.apply(resource("DeviceClass", "gpus", extendedResourceName=GPU))
        assert site.bound("job", 2) == ["a1", "a2"]
        assert "cannot follow" not in controller.log  # though this cluster has no LeaderWorkerSets

        controller.kill()
        role = "/apis/rbac.authorization.k8s.io/v1/clusterroles/phalanx-gang-controller"
        rules = [rule for rule in kube.call("GET", role)["rules"] if rule["apiGroups"][0] in ("", "phalanx.dev")]
        kube.call("PATCH", role, {"rules": rules})
        site.add_node("b1")
        site.add_gang("plain", 1)
        site.controller().says("cannot follow DeviceClass")
        assert site.bound("plain", 1) == ["b1"]
        site.clear()
