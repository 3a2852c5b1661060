"""Cold storage in S3, Google Cloud Storage or Azure. Credentials come from the environment, as obstore reads it.

A call fails with PermissionError if the settings are wrong, so that no caller waits for the bucket to come back.
"""

import concurrent.futures
import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import obstore.store
from obstore.exceptions import AlreadyExistsError, BaseError

from phalanx_train.checkpoint.cold import bucket_errors
from phalanx_train.errors import UsageError
from phalanx_train.util.aio import in_thread

if TYPE_CHECKING:
    from obstore.store import RetryConfig

PART_BYTES = 8 << 20
PARTS_AT_ONCE = 12
_PIECE_BYTES = 1 << 20  # of a part that is being read: all that is held outside the destination
_SCHEMES = ("s3", "gs", "az")
_MAX_PARTS = 10_000
_CONFLICT_PAUSES = (0.1, 0.2, 0.4, 0.8, 1.6)

# obstore's default of ten retries is used up in 2 to 5 s. That suits a small request, which its caller can repeat. But
# one failed part would waste all the others of a large file, so those are retried by the clock.
_PART_RETRIES: "RetryConfig" = {
    "max_retries": 1000,
    "retry_timeout": timedelta(seconds=60),
    "backoff": {"max_backoff": timedelta(seconds=5)},
}


class Bucket:
    """A `StorageBackend` under a bucket's URL."""

    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url)
            if parts.scheme not in _SCHEMES or not parts.netloc:
                raise ValueError("a URL must begin with s3://, gs:// or az://, and name a bucket")
            if "@" in parts.netloc or parts.query:
                raise ValueError("credentials belong in the environment, not in its URL")
            if parts.scheme == "s3" and (problem := bucket_errors.bad_s3_setting(os.environ)):
                raise ValueError(problem)
            self._store = obstore.store.from_url(url)
            self._large_files = obstore.store.from_url(url, retry_config=_PART_RETRIES)
        except (ValueError, BaseError) as error:
            raise UsageError(f"the cold tier cannot be used: {bucket_errors.summarize(error)}") from None
        self._url = url.rstrip("/")
        self._has_worked = False
        self._has_conditional_put = True

    def __str__(self) -> str:
        return self._url

    def folders(self) -> list[str]:
        """The prefixes directly under the URL."""
        with self._as_os_error():
            return list(self._store.list_with_delimiter()["common_prefixes"])

    def sizes(self, folder: str) -> dict[str, int]:
        """The size of each object in a folder, by name."""
        with self._as_os_error():
            objects = self._store.list_with_delimiter(folder)["objects"]
        return {each["path"].rpartition("/")[2]: each["size"] for each in objects}

    def read(self, folder: str, file: str, into: memoryview, offset: int = 0) -> None:
        """Fill `into` from an object, beginning at `offset`, several parts at once."""
        store = self._large_files if len(into) > PART_BYTES else self._store

        def read_part(start: int) -> None:
            end = min(start + PART_BYTES, len(into))
            with self._as_os_error():
                response = store.get(f"{folder}/{file}", options={"range": (offset + start, offset + end)})
                for piece in response.stream(_PIECE_BYTES):
                    into[start : start + len(piece)] = piece
                    start += len(piece)
            if start != end:
                raise OSError(f"{self}/{folder}/{file} has grown shorter")

        _in_parallel(read_part, range(0, len(into), PART_BYTES))

    def write(self, folder: str, file: str, data: memoryview) -> None:
        """Write an object; a large one as a multipart upload."""
        path, size = f"{folder}/{file}", max(PART_BYTES, len(data) // _MAX_PARTS + 1)
        with self._as_os_error():
            if len(data) <= size:
                self._store.put(path, data, use_multipart=False)
            else:  # as slices, so that obstore never has the whole buffer to copy
                parts = (data[start : start + size] for start in range(0, len(data), size))
                self._large_files.put(path, parts, chunk_size=size, max_concurrency=PARTS_AT_ONCE)

    def create(self, folder: str, file: str, data: bytes) -> bool:
        """Write a file with a conditional put, and say whether this call made it.

        Some S3-compatible servers refuse such a put, and some ignore its condition. On those, a file that is there
        already still stands; but of two rivals at the same moment, the later wins.
        """
        path = f"{folder}/{file}"
        for pause in _CONFLICT_PAUSES:
            if self._content(path) is not None:
                return False
            conditional = self._has_conditional_put
            with self._as_os_error():
                try:
                    self._store.put(path, data, mode="create" if conditional else "overwrite", use_multipart=False)
                    return conditional or self._content(path) == data
                except AlreadyExistsError as error:
                    if (found := self._content(path)) is not None:  # ours, if only the answer to a first try was lost
                        return found == data and bucket_errors.was_retried(error)
                except (BaseError, NotImplementedError) as error:
                    if not (conditional and bucket_errors.lacks_conditional_put(error)):
                        raise
                    self._has_conditional_put = False
                    continue
            time.sleep(pause)  # S3 answers 409 while a rival's put is under way, and that may yet fail
        raise OSError(f"{self}/{path} cannot be created: the server keeps reporting a conflict with another write")

    def remove(self, folder: str, first: str) -> None:
        """Delete a folder's objects, beginning with `first`."""
        for file in sorted(self.sizes(folder), key=lambda file: file != first):
            self.delete(folder, file)

    def delete(self, folder: str, file: str) -> None:
        """Delete one object, if it is there."""
        with contextlib.suppress(FileNotFoundError), self._as_os_error():
            self._store.delete(f"{folder}/{file}")

    def _content(self, path: str) -> bytes | None:
        with contextlib.suppress(FileNotFoundError), self._as_os_error():
            return bytes(self._store.get(path).bytes())
        return None

    @contextlib.contextmanager
    def _as_os_error(self) -> Iterator[None]:
        try:
            yield
        except (BaseError, ValueError, FileNotFoundError, NotImplementedError) as error:
            raise bucket_errors.os_error(error, self._has_worked) from None
        except BaseException as error:
            if type(error).__name__ != "PanicException":  # Rust's; it cannot be imported, and is no Exception
                raise
            raise PermissionError(f"no request can be made of this URL and these settings ({error})") from None
        self._has_worked = True


def _in_parallel(work: Callable[[int], None], items: range) -> None:
    """Stop at the first failure, and raise it once no call is running.

    Not a ThreadPoolExecutor, whose threads would keep the process from ending while a request hangs.
    """
    remaining, failed = iter(items), threading.Event()

    def take_items() -> None:
        try:
            for item in remaining:
                if not failed.is_set():
                    work(item)
        except BaseException:
            failed.set()
            raise

    threads = [in_thread(take_items) for _ in items[:PARTS_AT_ONCE]]
    concurrent.futures.wait(threads)
    for thread in threads:
        thread.result()
