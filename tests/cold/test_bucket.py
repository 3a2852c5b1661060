"""A bucket that throttles, that is set up wrongly, or that lacks a part of S3. `make test-long` adds a real MinIO."""

import concurrent.futures
import itertools
import random
import threading

import pytest
from obstore.exceptions import GenericError

from phalanx_train.checkpoint.cold import bucket_errors
from phalanx_train.checkpoint.cold.backend import open_backend
from phalanx_train.checkpoint.cold.bucket import PART_BYTES
from phalanx_train.checkpoint.cold.store import ColdStore
from phalanx_train.errors import UsageError
from tests.cold.writer import content, save
from tests.harness.certificates import Authority
from tests.harness.machine import TIMEOUT, free_port
from tests.harness.s3 import MinIO, Proxy, Refusal, environment, use

LARGE = random.Random(0).randbytes(2 * PART_BYTES + 12345)
SLOW_DOWN = Refusal(503, "SlowDown")


def read(backend, file, size):
    data = bytearray(size)
    backend.read("folder", file, memoryview(data))
    return data


def calls(backend):
    return {
        "folders": backend.folders,
        "sizes": lambda: backend.sizes("folder"),
        "read": lambda: read(backend, "file", 1),
        "read in parts": lambda: read(backend, "file", len(LARGE)),
        "write": lambda: backend.write("folder", "file", memoryview(b"x")),
        "write in parts": lambda: backend.write("folder", "file", memoryview(LARGE)),
        "create": lambda: backend.create("folder", "file", b"x"),
        "delete": lambda: backend.delete("folder", "file"),
    }


def fails_for_good(backend, says):
    for name, call in calls(backend).items():
        with pytest.raises(PermissionError, match=says) as failure:
            call()
        assert "\n" not in str(failure.value), name


def refusing(times, refusal, which=lambda request: True):
    count = itertools.count()
    return lambda request: refusal if which(request) and next(count) < times else None


def is_conditional(request):
    return "If-None-Match" in request.headers


def is_second_part(request):
    return "partNumber=2" in request.path or request.headers.get("Range", "").startswith(f"bytes={PART_BYTES}-")


@pytest.mark.parametrize("size", [0, 1, PART_BYTES, PART_BYTES + 1, len(LARGE)])
def test_a_file_of_any_size_reads_back(either_s3, size):
    backend = open_backend(either_s3.url)
    backend.write("folder", "file", memoryview(LARGE)[:size])
    assert backend.sizes("folder") == {"file": size}
    assert read(backend, "file", size) == LARGE[:size] and read(backend, "file", size // 2) == LARGE[: size // 2]


def test_a_read_may_begin_anywhere(either_s3):
    backend = open_backend(either_s3.url)
    backend.write("folder", "file", memoryview(LARGE))
    for size in (5, PART_BYTES + 5):
        backend.read("folder", "file", memoryview(data := bytearray(size)), 777)
        assert data == LARGE[777 : 777 + size]


def test_a_file_that_is_missing_or_too_short_is_an_error(either_s3):
    backend = open_backend(either_s3.url)
    backend.write("folder", "file", memoryview(LARGE))
    with pytest.raises(OSError, match="file has grown shorter"):
        read(backend, "file", len(LARGE) + 1)
    with pytest.raises(FileNotFoundError):
        read(backend, "another", len(LARGE))


def test_the_parts_of_a_file_are_written_and_read_at_the_same_time(proxy):
    backend, all_parts = open_backend(proxy.url), threading.Barrier(3, timeout=TIMEOUT / 3)

    def wait_for_the_others(request):
        if "partNumber" in request.path or "Range" in request.headers:
            all_parts.wait()

    proxy.refuse = wait_for_the_others
    backend.write("folder", "file", memoryview(LARGE))
    assert read(backend, "file", len(LARGE)) == LARGE and not all_parts.broken


def test_a_read_stops_at_its_first_failed_part(proxy):
    proxy.refuse = lambda request: Refusal(403, "AccessDenied")
    with pytest.raises(PermissionError):
        read(open_backend(proxy.url), "file", 30 * PART_BYTES)
    assert len(proxy.requests) <= 12


@pytest.mark.campaign
def test_a_request_that_hangs_is_retried_after_the_users_timeout(proxy, monkeypatch):
    monkeypatch.setenv("AWS_TIMEOUT", "2s")
    backend, retried = open_backend(proxy.url), threading.Event()
    proxy.refuse = lambda _: retried.set() if len(proxy.requests) > 1 else retried.wait(10) and None
    assert backend.folders() == [] and retried.is_set()


def test_a_small_write_outlasts_throttling(proxy):
    backend = open_backend(proxy.url)
    proxy.refuse = refusing(5, SLOW_DOWN)
    backend.write("folder", "file", memoryview(b"abc"))
    assert len(proxy.requests) == 6 and read(backend, "file", 3) == b"abc"


@pytest.mark.campaign
def test_a_part_that_is_throttled_for_longer_is_retried_alone(proxy):
    backend = open_backend(proxy.url)
    proxy.refuse = refusing(11, SLOW_DOWN, is_second_part)  # once more than obstore's default allows
    backend.write("folder", "file", memoryview(LARGE))
    proxy.refuse = refusing(11, SLOW_DOWN, is_second_part)
    assert read(backend, "file", len(LARGE)) == LARGE
    assert sum(map(is_second_part, proxy.requests)) == 2 * 12
    assert sum("partNumber=1" in request.path for request in proxy.requests) == 1


def test_a_write_that_fails_leaves_no_file_and_no_parts_and_can_be_repeated(proxy):
    backend = open_backend(proxy.url)
    proxy.refuse = refusing(1, Refusal(400, "RequestTimeout"), is_second_part)
    with pytest.raises(OSError, match="400 Bad Request: RequestTimeout") as failure:
        backend.write("folder", "file", memoryview(LARGE))
    assert type(failure.value) is OSError and backend.sizes("folder") == {}
    assert any(request.method == "DELETE" and "uploadId" in request.path for request in proxy.requests)
    backend.write("folder", "file", memoryview(LARGE))
    assert read(backend, "file", len(LARGE)) == LARGE


def test_an_outage_is_not_taken_for_a_mistake(s3, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT", f"http://127.0.0.1:{free_port()}")
    with pytest.raises(OSError, match=r"127\.0\.0\.1:\d+: .*Connection refused") as failure:
        open_backend(s3.url).folders()
    assert type(failure.value) is OSError


def test_a_bucket_that_does_not_exist_fails_for_good(either_s3):
    fails_for_good(open_backend("s3://no-such-bucket/run"), "NoSuchBucket.*check the bucket's name")


@pytest.mark.parametrize(
    ("refusal", "says"),
    [
        (Refusal(403, "InvalidAccessKeyId"), "403 Forbidden: InvalidAccessKeyId.*check the credentials"),
        (Refusal(401), "401 Unauthorized.*check the credentials"),
        (Refusal(400, "ExpiredToken"), "ExpiredToken.*check the credentials"),
        (Refusal(301, "PermanentRedirect"), "set AWS_REGION"),
    ],
)
def test_a_refusal_that_waiting_cannot_end_fails_for_good(proxy, refusal, says):
    proxy.refuse = lambda request: refusal
    fails_for_good(open_backend(proxy.url), says)


@pytest.mark.campaign
@pytest.mark.parametrize(
    ("variable", "value", "says"),
    [
        ("AWS_ACCESS_KEY_ID", "stranger", "InvalidAccessKeyId.*check the credentials"),
        ("AWS_SECRET_ACCESS_KEY", "wrong", "SignatureDoesNotMatch.*check the credentials"),
        ("AWS_REGION", "eu-west-1", "expecting 'us-east-1'.*set AWS_REGION"),
    ],
)
def test_a_real_server_refuses_a_wrong_key_or_region_for_good(minio, monkeypatch, variable, value, says):
    monkeypatch.setenv(variable, value)
    fails_for_good(open_backend(minio.url), says)


def test_an_http_endpoint_names_the_variable_that_allows_it(s3, monkeypatch):
    monkeypatch.delenv("AWS_ALLOW_HTTP")
    fails_for_good(open_backend(s3.url), "set AWS_ALLOW_HTTP=true")


@pytest.mark.campaign
def test_https_to_a_server_without_tls_fails_for_good(minio, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT", minio.env["AWS_ENDPOINT"].replace("http", "https"))
    with pytest.raises(PermissionError, match="does not speak TLS"):
        open_backend(minio.url).folders()


@pytest.mark.campaign
def test_a_server_with_a_private_ca_fails_for_good_until_the_advice_is_followed(tmp_path, monkeypatch):
    authority = Authority(tmp_path / "ca")
    with MinIO(tmp_path, authority) as server:
        use(server, monkeypatch)
        with pytest.raises(PermissionError, match="not trusted; for a private CA, set SSL_CERT_FILE"):
            open_backend(server.url).folders()
        monkeypatch.setenv("SSL_CERT_FILE", str(authority.cert))
        assert open_backend(server.url).folders() == []
        monkeypatch.setenv("AWS_ENDPOINT", server.env["AWS_ENDPOINT"].replace("https", "http"))
        with pytest.raises(PermissionError, match="400 Bad Request; check the bucket's name and the endpoint"):
            open_backend(server.url).folders()


@pytest.mark.parametrize(
    ("variable", "value", "says"),
    [
        ("AWS_ENDPOINT", "127.0.0.1:9", "must begin with https:// or http://"),
        ("AWS_ENDPOINT_URL", "http://127.0.0.1:9 ", "has a space or a line break"),
        ("AWS_ACCESS_KEY_ID", "sesame\n", "has a space or a line break"),
        ("AWS_SESSION_TOKEN", "sesame\r\n", "has a space or a line break"),
    ],
)
def test_a_malformed_setting_is_named_at_the_start(monkeypatch, variable, value, says):
    for name, setting in (environment(free_port()) | {variable: value}).items():
        monkeypatch.setenv(name, setting)
    with pytest.raises(UsageError, match=f"{variable} {says}") as refusal:
        open_backend("s3://bucket/run")
    assert "sesame" not in str(refusal.value)


def test_a_setting_on_which_obstore_panics_is_an_error_and_no_hang(s3, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT", s3.env["AWS_ENDPOINT"] + "/<prefix>")
    fails_for_good(open_backend(s3.url), "no request can be made")


LISTING = "Generic S3 error: Error performing list request: Error performing GET https://host/b?sig=sesame in 1ms - "
PUTTING = "Generic S3 error: Error performing PUT https://host/b/file?sig=sesame in 1ms - "
ANSWER = "Server returned non-2xx status code: "
NO_ROLE = "Generic S3 error: Error performing PUT http://metadata/latest/api/token in 9s - HTTP error: timed out"
UNTRUSTED = f"{LISTING}HTTP error: error sending request\n\nDebug source:\nInvalidCertificate(UnknownIssuer)"


@pytest.mark.parametrize(
    ("text", "has_worked", "kind", "says"),
    [
        (NO_ROLE, False, PermissionError, "AWS profiles are not read"),
        (NO_ROLE, True, OSError, "timed out"),
        (UNTRUSTED, False, PermissionError, "certificate is not trusted"),
        (UNTRUSTED, True, OSError, "InvalidCertificate"),
        (f"{LISTING}{ANSWER}404 Not Found: <html>", False, PermissionError, "check the bucket's name"),
        (f"{LISTING}{ANSWER}404 Not Found: <html>", True, OSError, "https://host answered 404 Not Found"),
        (f"{LISTING}{ANSWER}400 Bad Request: <Code>RequestTimeout</Code>", False, OSError, "RequestTimeout"),
        (f"{LISTING}{ANSWER}429 Too Many Requests: ", False, OSError, "429"),
        (f"{PUTTING}{ANSWER}500 Internal Server Error: ", False, OSError, "500"),
        (f"{PUTTING}{ANSWER}404 Not Found: <Code>ContainerNotFound</Code>", True, PermissionError, "bucket's name"),
        (f"{PUTTING}{ANSWER}403 Forbidden: <CanonicalRequest>sesame</CanonicalRequest>", True, PermissionError, "403"),
        ("DeleteObjects request failed for key a: No (code: AccessDenied)", True, PermissionError, "credentials"),
        ("Generic MicrosoftAzure error: cannot parse https://host/b?sig=sesame", False, OSError, "cannot parse"),
    ],
)
def test_each_failure_is_an_outage_or_a_mistake_and_shows_no_token(text, has_worked, kind, says):
    error = bucket_errors.os_error(GenericError(text), has_worked)
    assert type(error) is kind and says in str(error) and "sesame" not in str(error)


@pytest.mark.parametrize("status", [501, 400, None], ids=["501", "400", "disabled"])
def test_a_server_with_no_conditional_put_gets_its_manifests_and_keeps_the_first_file(proxy, monkeypatch, status):
    if status:
        proxy.refuse = lambda request: Refusal(status, "NotImplemented") if is_conditional(request) else None
    else:
        monkeypatch.setenv("AWS_CONDITIONAL_PUT", "disabled")
    backend = open_backend(proxy.url)
    cold_store = ColdStore(backend)
    folders = [save(cold_store, step) for step in (1, 2)]
    assert cold_store.newest(print).shard(2).view == content(2, 2) and not cold_store.finish(folders[-1], 2, 3)
    assert backend.create("folder", "file", b"first") and not backend.create("folder", "file", b"later")
    assert read(backend, "file", 5) == b"first"


def test_a_server_that_ignores_the_condition_keeps_the_first_file(s3, monkeypatch):
    with Proxy(s3) as proxy:  # not MinIO, which would miss a header that was signed
        use(proxy, monkeypatch)
        proxy.refuse = lambda request: request.headers.__delitem__("If-None-Match")
        backend = open_backend(proxy.url)
        assert backend.create("folder", "file", b"first") and not backend.create("folder", "file", b"later")
        assert read(backend, "file", 5) == b"first"


@pytest.mark.campaign
@pytest.mark.parametrize("texts", [[b"same"] * 8, [b"rival %d" % n for n in range(8)]], ids=["same", "different"])
def test_of_rivals_who_create_a_file_on_a_real_server_one_wins(minio, texts):
    start = threading.Barrier(len(texts), timeout=TIMEOUT)

    def create(text):
        backend = open_backend(minio.url)
        start.wait()
        return backend.create("folder", "file", text)

    with concurrent.futures.ThreadPoolExecutor(len(texts)) as pool:
        (winner,) = itertools.compress(texts, pool.map(create, texts))
    assert read(open_backend(minio.url), "file", len(winner)) == winner


@pytest.mark.parametrize("rival", [b"mine", b"hers"])
def test_a_rival_who_creates_the_file_just_before_the_put_wins(proxy, rival):
    backend = open_backend(proxy.url)
    proxy.refuse = lambda put: backend.write("folder", "file", memoryview(rival)) if is_conditional(put) else None
    assert not backend.create("folder", "file", b"mine") and read(backend, "file", 4) == rival


@pytest.mark.parametrize(
    "refusal",
    [Refusal(500, "InternalError", after_effect=True), Refusal(409, "ConditionalRequestConflict")],
    ids=["the answer is lost", "a rival's put that then fails"],
)
def test_a_creator_is_not_told_of_a_rival_that_is_not_there(proxy, refusal):
    backend = open_backend(proxy.url)
    proxy.refuse = refusing(1, refusal, is_conditional)
    assert backend.create("folder", "file", b"mine") and read(backend, "file", 4) == b"mine"
