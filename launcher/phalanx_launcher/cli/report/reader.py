"""Reads event logs, which may be truncated, re-encoded, concatenated, or mixed with other output."""

import contextlib
import io
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec
import webencodings

from phalanx_launcher.observe.events import FORMAT, AnyEvent, LogEvent
from phalanx_launcher.util.text import some
from phalanx_train.errors import UsageError

MAX_LINE = 4 << 20  # characters; the members of the largest gang fit
MAX_EVENTS = 10_000_000
_CHUNK_BYTES = 1 << 20

_START = re.compile(r'(?=\{\s*"event"\s*:)')  # which no JSON string can hold, since its quotes are escaped
_EVENT: "msgspec.json.Decoder[AnyEvent]" = msgspec.json.Decoder(AnyEvent, strict=False)  # 1.0 and "1" are 1
_KINDS = {kind.__struct_config__.tag for kind in LogEvent.__subclasses__()}
_UNREADABLE, _NEWER = "not an event", "from a newer Phalanx"


class _Header(msgspec.Struct):
    event: str
    format: int = FORMAT


class Reader:
    """Reads event logs, and keeps the files' `paths` and the `notices` about lines that it skipped."""

    def __init__(self) -> None:
        self.notices: list[str] = []
        self.paths: list[Path] = []
        self._count = 0

    def events(self, names: Iterable[str]) -> Iterator[AnyEvent]:
        """The events in these files and folders, in the order of their lines."""
        self.paths = list(dict.fromkeys(path for name in names for path in _files(Path(name))))
        for path in self.paths:
            try:
                yield from self._read(path)
            except OSError as error:
                raise UsageError(f"cannot read {path}: {error.strerror}") from None

    def _read(self, path: Path) -> Iterator[AnyEvent]:
        skipped: Counter[str] = Counter()
        first: dict[str, int] = {}
        for number, line in enumerate(_lines(path), 1):
            for found in _parse(line):
                if isinstance(found, str):
                    skipped[found] += 1
                    first.setdefault(found, number)
                elif self._count >= MAX_EVENTS:
                    raise UsageError(f"the logs pass the limit of {MAX_EVENTS:,} events at {path}; give fewer of them")
                else:
                    self._count += 1
                    yield found
        for why, count in skipped.items():
            self.notices.append(f"{path}: skipped {some(count, 'line')}, the first at line {first[why]}: {why}")


def _files(path: Path) -> list[Path]:
    if not os.path.isdir(path):
        return [path]
    found = sorted(file for pattern in ("*.jsonl", "*.jsonl.[0-9]") for file in path.rglob(pattern) if file.is_file())
    if not found:
        raise UsageError(f"{path} holds no event log (*.jsonl); phalanx-run writes one with --events-file")
    return found


def _lines(path: Path) -> Iterator[str]:
    """The file's lines, streamed. Most of a line that is past `MAX_LINE` is dropped, to bound the memory."""
    with open(path, "rb") as file:
        chunks, _ = webencodings.iter_decode(iter(lambda: file.read(_CHUNK_BYTES), b""), "utf-8")
        newlines, rest = io.IncrementalNewlineDecoder(None, translate=True), ""
        for chunk in chunks:
            *lines, rest = (rest[:MAX_LINE] + newlines.decode(chunk)).split("\n")
            yield from lines
        yield rest


def _parse(line: str) -> list[AnyEvent | str]:
    """The events of a line, or why it has none. Other output, or a torn event, can share a line with a whole one."""
    if len(line) >= MAX_LINE:
        return [_UNREADABLE]
    if not line.strip():
        return []
    if not isinstance(whole := _decode(line), str):
        return [whole]
    return [_decode(part[: part.rfind("}") + 1]) for part in _START.split(line)[1:]] or [whole]


def _decode(text: str) -> AnyEvent | str:
    with contextlib.suppress(msgspec.DecodeError, RecursionError):
        event = _EVENT.decode(text)
        return _NEWER if event.format > FORMAT else event if event.time and event.agent else _UNREADABLE
    with contextlib.suppress(msgspec.DecodeError, RecursionError):
        header = msgspec.json.decode(text, type=_Header, strict=False)
        if header.format > FORMAT or header.event not in _KINDS:
            return _NEWER
    return _UNREADABLE
