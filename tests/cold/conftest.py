import pytest

from tests.harness.s3 import S3


@pytest.fixture
def s3(monkeypatch):
    with S3() as server:
        for variable, value in server.env.items():
            monkeypatch.setenv(variable, value)
        yield server
