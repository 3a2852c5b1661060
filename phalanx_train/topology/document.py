"""Parses YAML and JSON from the parser's events: scalars stay text, values know their line, and aliases are counted."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

import yaml

from phalanx_train.errors import UsageError
from phalanx_train.topology.values import Items, Table, Text, absent, origin, refusal, table

MAX_VALUES = 3_000_000  # of one file, with its keys
MAX_ALIASED = 1_000_000  # values that the aliases of one file stand for
MAX_NESTING = 100

_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_SURROGATE_PAIR = re.compile(r"(?<!\\)\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}", re.IGNORECASE)


@dataclass
class _Open:
    """A list or a mapping whose end has not come yet."""

    start: Any
    origin: str
    values: list[Any] = field(default_factory=list)
    size: int = 1  # with its aliases expanded


def parse(content: str, file: str) -> list[Any]:
    """The documents in a file's text that are not empty. Raises `UsageError`, with the line."""
    if content.lstrip().startswith(("{", "[")):  # JSON escapes some characters as a pair, which YAML refuses
        content = _SURROGATE_PAIR.sub(lambda pair: json.loads(f'"{pair[0]}"'), content).replace("\t", " ")
    try:
        return [document for document in _build(_without_tabs(content, file), file) if not absent(document)]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = "; inside {...} or [...], a hostlist needs quotes" if "flow" in (error.context or "") else ""
        if tab := _first_tab(content):
            hint += f"; line {tab} is indented with a tab, so try spaces"
        raise UsageError(f"{file}:{line}: unknown format, or broken YAML or JSON: {error.problem}{hint}") from None
    except yaml.reader.ReaderError as error:
        line = content.count("\n", 0, max(content.find(chr(error.character)), 0)) + 1
        raise UsageError(f"{file}:{line}: unknown format: the character {error.character:#x} is not text") from None


def _without_tabs(content: str, file: str) -> str:
    """The text with tabs expanded, since YAML forbids them in indentation.

    A tab is taken to be wider than any run of spaces that is used for indentation beside it.
    """
    if "\t" not in content:
        return content
    spaces = max(map(len, re.findall(r"^\t*( *)[^\s#]", content, re.MULTILINE)), default=0)
    if spaces >= 8 and (line := _first_tab(content)):
        raise UsageError(
            f"{file}:{line}: this line is indented with a tab and others with spaces; use one or the other"
        )
    return content.expandtabs(2 if spaces < 2 else 4 if spaces < 4 else 8)


def _first_tab(content: str) -> int | None:
    match = re.search(r"^\t[ \t]*[^\s#]", content, re.MULTILINE)
    return content.count("\n", 0, match.start()) + 1 if match else None


def _build(content: str, file: str) -> list[Any]:
    stack = [_Open(None, file)]
    anchors: dict[str, tuple[Any, int]] = {}
    built = aliased = 0
    for event in yaml.parse(content, _LOADER):
        here = f"{file}:{event.start_mark.line + 1 if event.start_mark else 1}"
        value: Any
        if isinstance(event, yaml.ScalarEvent):
            value, size, anchor = Text.at(here, event.value), 1, event.anchor
            if event.style:
                value.quoted = True
        elif isinstance(event, yaml.CollectionStartEvent):
            if len(stack) > MAX_NESTING:
                raise UsageError(f"{here}: values nest past the limit of {MAX_NESTING} levels")
            stack.append(_Open(event, here))
            continue
        elif isinstance(event, yaml.CollectionEndEvent):
            done = stack.pop()
            value = _table(done.values) if isinstance(event, yaml.MappingEndEvent) else Items(done.values)
            value.origin, size, anchor = done.origin, done.size, done.start.anchor
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                inside = any(each.start.anchor == event.anchor for each in stack[1:])
                cause = "makes a cycle: it is inside its own anchor" if inside else "has no anchor before it"
                raise UsageError(f"{here}: the alias *{event.anchor} {cause}")
            (value, size), anchor = anchors[event.anchor], None
            if (aliased := aliased + size) > MAX_ALIASED:
                raise UsageError(f"{here}: aliases expand past the limit of {MAX_ALIASED:,} values")
        else:
            continue
        if (built := built + 1) > MAX_VALUES:
            raise UsageError(f"{here}: the file is past the limit of {MAX_VALUES:,} keys and values")
        if anchor:
            anchors[anchor] = value, size
        stack[-1].values.append(value)
        stack[-1].size += size
    return stack[0].values


def _table(values: list[Any]) -> Table:
    own, merged = Table(), []
    for key, value in zip(values[::2], values[1::2], strict=True):
        if not isinstance(key, Text):
            raise refusal(key, "a key must be text; quote it if it starts with a bracket")
        if key == "<<":
            merged += value if isinstance(value, list) else [value]
        elif key in own:
            first = next(each for each in own if each == key)
            raise refusal(key, f"{key[:80]} is in two places: here, and at {origin(first)}")
        else:
            own[key] = value
    for other in merged:
        own.update({key: value for key, value in table(other, "what << merges").items() if key not in own})
    return own
