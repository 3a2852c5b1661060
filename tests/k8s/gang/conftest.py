import contextlib

import pytest

from tests.harness.etcd import Etcd
from tests.k8s.gang import leader_worker_sets
from tests.k8s.gang.ground import Site, install


@pytest.fixture(scope="session")
def controller_token(kube):
    return install(kube)


@pytest.fixture(scope="session")
def lws_crd(kube):
    leader_worker_sets.install_crd(kube)


@pytest.fixture(scope="session")
def gang_etcd(tmp_path_factory):
    """Not the one of other tests, since these wipe it."""
    with Etcd(tmp_path_factory.mktemp("gang-etcd"), 1) as cluster:
        yield cluster


@pytest.fixture
def site(kube, controller_token, gang_etcd, tmp_path):
    with contextlib.closing(Site(kube, controller_token, gang_etcd.endpoint, tmp_path)) as site:
        yield site
        site.clear()
    for controller in site.controllers:
        print(f"---- controller ----\n{controller.log}")
    assert not any("Traceback" in controller.log for controller in site.controllers)
