import contextlib

import pytest

from tests.harness.jobsets import Cluster, install_crd
from tests.harness.kube import Kube


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "kube" in item.fixturenames:
            item.add_marker(pytest.mark.k8s)


@pytest.fixture(scope="session")
def kube(tmp_path_factory):
    with Kube(tmp_path_factory.mktemp("kube")) as plane:
        yield plane


@pytest.fixture(scope="session")
def jobset_crd(kube):
    install_crd(kube)


@pytest.fixture
def cluster(kube, jobset_crd):
    with contextlib.closing(Cluster(kube)) as ours:
        yield ours
