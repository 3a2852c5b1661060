"""Jobs whose cold tier is a bucket."""

import pytest

from tests.cold.test_jobs import FLAGS, restored, wait_for_cold_step
from tests.harness.s3 import Proxy, Refusal, use


def test_a_bucket_that_does_not_exist_ends_the_job_without_waiting_for_it(job, s3):
    job.configure("count.py", 3, cold_dir="s3://no-such-bucket/run", rdzv_conf="join_timeout=3600", **FLAGS)
    node = job.start("a")
    assert node.exit_code() == 2 and "check the bucket's name" in node.says("NoSuchBucket")
    assert not job.points.seen("step")


@pytest.mark.campaign
def test_a_wrong_key_ends_the_job_without_waiting_for_it(job, minio, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "sesame")
    job.configure("count.py", 3, cold_dir=minio.url, rdzv_conf="join_timeout=3600", **FLAGS)
    node = job.start("a")
    assert node.exit_code() == 2 and "check the credentials" in node.says("SignatureDoesNotMatch")
    assert "sesame" not in node.log


@pytest.mark.campaign
@pytest.mark.parametrize("conditional_put", [True, False], ids=["as it is", "with no conditional put"])
def test_three_nodes_save_to_a_real_server_that_throttles_and_resume(make_job, minio, monkeypatch, conditional_put):
    def refuse(request):
        if "If-None-Match" in request.headers and not conditional_put:
            return Refusal(501, "NotImplemented")
        tries = sum(earlier[:2] == request[:2] for earlier in proxy.requests)
        return Refusal(503, "SlowDown") if "safetensors" in request.path and tries <= 5 else None

    with Proxy(minio) as proxy:
        use(proxy, monkeypatch)
        proxy.refuse = refuse
        first, second = make_job(), make_job()
        hold = first.points.hold("step", step=4)
        for job in (first, second):
            job.configure("count.py", 6, nnodes=3, cold_dir=proxy.url, **FLAGS)
        a, *others = first.gang("abc")
        hold.reached(3)
        first.sealed(3)
        a.kill()
        assert [node.exit_code() for node in others] == [75, 75]
        assert len(wait_for_cold_step(proxy.url, 3).manifest.shards) == 3

        assert [node.exit_code() for node in second.gang("abc")] == [0, 0, 0] and restored(second) == {3}
        wait_for_cold_step(proxy.url, 6)
