"""The cold tier, in folders and on moto."""

import pytest

from phalanx_train.checkpoint.cold.backend import open_backend
from tests.harness.s3 import S3, Proxy, Refusal, use

campaign = pytest.mark.campaign


def test_a_path_under_a_file_fails(doctor, tmp_path):
    (tmp_path / "file").touch()
    assert doctor("cold", f"--cold-dir={tmp_path}/file/run").says("cold", "failed", "Not a directory")


@campaign
@pytest.mark.parametrize(
    ("location", "cause"),
    [
        ("", "name is empty"),
        ("step-000000000003-c9596001", "is one checkpoint"),
        ("ftp://bucket", "must begin with s3://"),
        ("s3://key:hidden/more@bucket/run", "credentials belong in the environment"),
        ("s3://bucket/run?signature=hidden", "credentials belong in the environment"),
    ],
)
def test_a_location_that_cannot_work(doctor, s3, location, cause):
    result = doctor("cold", f"--cold-dir={location}", **s3.env)
    assert result.says("cold", "failed", cause) and "hidden" not in result.printed


@campaign
def test_no_cold_folder_is_skipped_and_a_small_one_is_a_warning(doctor, tmp_path):
    assert doctor("cold").says("cold", "skipped")
    assert doctor("cold", f"--cold-dir={tmp_path}", "--state-size=1e9").says("cold", "warning", "less than")


@pytest.fixture
def s3(monkeypatch):
    with S3() as server:
        use(server, monkeypatch)
        yield server


@campaign
def test_a_bucket_is_written_to_and_left_empty_even_if_a_write_is_refused(doctor, s3):
    with Proxy(s3) as proxy:
        assert doctor("cold", f"--cold-dir={s3.url}", **proxy.env).says("cold", "ok", "0 checkpoints")
        assert sum(request.method == "PUT" for request in proxy.requests) == 2
        proxy.refuse = lambda request: request.path.endswith("/shard") and Refusal(403, "hidden-key")
        env = proxy.env | {"AWS_ACCESS_KEY_ID": "hidden-key"}
        result = doctor("cold", f"--cold-dir={s3.url}", **env)
    assert result.says("cold", "failed", "403", "***", "check the credentials") and "hidden" not in result.printed
    assert open_backend(s3.url).folders() == []


@campaign
def test_a_bucket_that_is_not_there(doctor, s3):
    assert doctor("cold", "--cold-dir=s3://other/run", **s3.env).says("cold", "failed", "NoSuchBucket")


@campaign
def test_a_bucket_that_refuses_deletions_names_what_is_left(doctor, s3):
    with Proxy(s3) as proxy:
        proxy.refuse = lambda request: request.method in ("DELETE", "POST") and Refusal(403, "AccessDenied")
        result = doctor("cold", f"--cold-dir={s3.url}", **proxy.env)
    (left,) = open_backend(s3.url).folders()
    assert result.says("cold", "failed", "AccessDenied", left)
