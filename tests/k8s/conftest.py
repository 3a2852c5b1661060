import pytest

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
