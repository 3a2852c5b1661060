"""Tells a bucket's outage from a mistake in its settings, and says which setting.

obstore gives most failures one class, a listing's 403 among them, so this goes by their text.
"""

import html
import re
from collections.abc import Mapping

_STATUS = re.compile(r"non-2xx status code: (\d{3})([A-Za-z ]*)")
_ENDPOINTS = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
_SENT_AS_HEADERS = ("AWS_ACCESS_KEY_ID", "AWS_SESSION_TOKEN", "AWS_REGION", "AWS_DEFAULT_REGION")
_METADATA_SERVICE = re.compile("/latest/(api/token|meta-data)|/computeMetadata/|/metadata/identity/")

_NO_BUCKET = ("NoSuchBucket", "InvalidBucketName", "ContainerNotFound", "InvalidResourceName")
_WRONG_REGION = ("AuthorizationHeaderMalformed", "IllegalLocationConstraintException", "InvalidRegion")
_DENIED = ("AccessDenied", "ExpiredToken", "InvalidToken", "InvalidAccessKeyId", "SignatureDoesNotMatch")

_CHECK_BUCKET = "check the bucket's name and the endpoint; Phalanx does not create buckets"
_CHECK_REGION = "set AWS_REGION to the bucket's region (the default is us-east-1)"
_CHECK_CREDENTIALS = "check the credentials in the environment, which must allow listing, reading, writing and deleting"
_GIVE_CREDENTIALS = (
    "the environment has no credentials, and no cloud metadata service gave any; for S3 set AWS_ACCESS_KEY_ID and "
    "AWS_SECRET_ACCESS_KEY, since AWS profiles are not read"
)


def bad_s3_setting(environ: Mapping[str, str]) -> str | None:
    """A value on which obstore would panic at its first request. Values are not repeated, since some are secret."""
    for name in (*_ENDPOINTS, *_SENT_AS_HEADERS):
        if re.search(r"[\x00-\x20\x7f]", environ.get(name, "")):
            return f"{name} has a space or a line break in it"
    for name in _ENDPOINTS:
        if name in environ and not environ[name].lower().startswith(("http://", "https://")):
            return f"{name} must begin with https:// or http://"
    return None


def os_error(error: BaseException, has_worked: bool) -> OSError:
    """PermissionError if waiting cannot help, FileNotFoundError for a missing object, and else a plain OSError.

    `has_worked` says that an earlier request succeeded, so that the endpoint and the source of credentials are right.
    """
    text, summary = str(error), summarize(error)
    if advice := _advice(text, has_worked):
        return PermissionError(f"{summary}; {advice}")
    return FileNotFoundError(summary) if isinstance(error, FileNotFoundError) else OSError(summary)


def lacks_conditional_put(error: BaseException) -> bool:
    """Whether the error says that the server has no conditional put."""
    text = str(error)
    return isinstance(error, NotImplementedError) or _status(text) == 501 or _field("Code", text) == "NotImplemented"


def was_retried(error: BaseException) -> bool:
    """Whether obstore sent the request more than once."""
    return bool(re.search(r"after \d+ retries", str(error)))


def summarize(error: BaseException) -> str:
    """The error in one line, without a URL's query or the rest of the server's answer, where a token can be."""
    text, _, details = str(error).partition("\n\nDebug source")
    host = re.search(r"Error performing [A-Z]+ (https?://[^/?\s]+)", text)
    if host and (status := _STATUS.search(text)):
        said = [f"{host[1]} answered {status[1]}{status[2].rstrip()}", _field("Code", text), _field("Message", text)]
        text = ": ".join(filter(None, said)).rstrip(".")
    elif host:
        causes = re.findall(r'message: "(.*)"|(TimedOut|InvalidCertificate)', details)
        text = ": ".join([host[1], text.rpartition(" - ")[2], *map("".join, causes[-1:])])
    return " ".join(re.sub(r"(://\S*)\?\S*", r"\1", text).split())[:400]


def _advice(text: str, has_worked: bool) -> str | None:
    of_one_key = re.search(r"\(code: (\w+)\)", text)  # a deletion can fail within an answer of 200
    status, code = _status(text), of_one_key[1] if of_one_key else _field("Code", text)
    if _METADATA_SERVICE.search(text):
        return None if has_worked else _GIVE_CREDENTIALS
    if code in _NO_BUCKET:
        return _CHECK_BUCKET
    if code in _WRONG_REGION or "incorrectly configured region" in text:
        return _CHECK_REGION
    if status in (401, 403) or code in _DENIED:
        return _CHECK_CREDENTIALS
    if "BadScheme" in text:
        return "for an http:// endpoint, set AWS_ALLOW_HTTP=true (on Azure, AZURE_ALLOW_HTTP=true)"
    if has_worked:
        return None
    if "InvalidCertificate" in text:
        return "the endpoint's certificate is not trusted; for a private CA, set SSL_CERT_FILE"
    if "InvalidContentType" in text:
        return "the endpoint does not speak TLS; write http://, and set AWS_ALLOW_HTTP=true"
    if "list request" in text and status in (400, 404, 405) and code != "RequestTimeout":
        return _CHECK_BUCKET
    return None


def _status(text: str) -> int | None:
    return int(match[1]) if (match := _STATUS.search(text)) else None


def _field(name: str, text: str) -> str:
    """A field of the XML in which S3, Google Cloud Storage and Azure all report an error."""
    return html.unescape(match[1]).strip() if (match := re.search(f"<{name}>([^<]*)</{name}>", text)) else ""
