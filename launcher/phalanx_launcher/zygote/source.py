"""Static analysis of a script: which environment variables it sets, and whether it makes a `State`."""

import ast
import functools
import os
import re
import sys
import sysconfig
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from phalanx_train.util.stamps import Stamp, stamp_of

RUN_PATH = "phalanx_launcher.zygote.run_path"
GENERATION_VARIABLE = "PHALANX_GENERATION"
_MAX_FILES = 200
_MAX_FILE_BYTES = 1 << 20
_STATE = re.compile(rb"\b(State|PhalanxCallback|latest_step)\b")
_RECOVERABLE = re.compile(rb"^[ \t]*@[\w.]*\brecoverable\b|^[^#\n]*\brecoverable\(", re.MULTILINE)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


class Write(NamedTuple):
    """An assignment to an environment variable in a script's source."""

    variable: str | None  # None if its name is computed
    value: str | None  # None unless it is a literal
    after: frozenset[str] = frozenset()  # the packages imported by then
    before: frozenset[str] = frozenset()  # and those imported later


def is_installed(path: str | Path) -> bool:
    """Whether a path is in an installed package."""
    return not {"site-packages", "dist-packages"}.isdisjoint(os.fspath(path).split(os.sep))


def is_standard(path: str) -> bool:
    """Whether a path is in the standard library."""
    return path.startswith(_STANDARD_LIBRARY + os.sep) and not is_installed(path)


class ScriptSource:
    """The source of a script or `-m` module, and of the user's own modules that it imports."""

    def __init__(self, arguments: Sequence[str]) -> None:
        """`arguments` are what follows `python -u`."""
        if list(arguments[:2]) == ["-m", RUN_PATH]:
            arguments = arguments[2:]
        is_module = arguments[0] == "-m"
        self.folder = os.getcwd() if is_module else os.path.dirname(os.path.realpath(arguments[0]))
        """What Python puts first on `sys.path`."""
        own = (entry for entry in sys.path if entry and not is_installed(entry) and not is_standard(entry + os.sep))
        self._roots = [Path(self.folder), *map(Path, own)]
        if is_module:
            self._files = _locate(f"{arguments[1]}.__main__", [Path(self.folder), *map(Path, sys.path)])
        else:
            self._files = [Path(arguments[0])]

    def prologue(self) -> dict[str, str]:
        """The variables that it always sets to literals before it imports anything but the standard library."""
        values: dict[str, str] = {}
        for statement in (statement for file in self._files for statement in _parse(file)):
            if any(name.partition(".")[0] not in sys.stdlib_module_names for name in _imports(statement)):
                break
            for write in _writes(statement.value if isinstance(statement, ast.Expr) else statement):
                if write.variable is not None and write.value is not None:
                    values[write.variable] = write.value
        return values

    def writes(self) -> list[Write]:
        """Every write to a variable, here and in the user's modules that this imports."""
        return self._follow_imports()[0]

    def makes_state(self) -> bool:
        """Whether the script, or one of the user's modules that it imports, seems to make a `State`."""
        return self._uses(_STATE)

    def is_recoverable(self) -> bool:
        """Whether the script, or one of the user's modules that it imports, seems to have a `recoverable` function."""
        return self._uses(_RECOVERABLE)

    def stamps(self) -> dict[Path, Stamp]:
        """For the script, and each of the user's modules that it imports, a value that changes when it is edited."""
        return {file: stamp_of(file) for file in self._follow_imports()[1]}

    def _uses(self, name: re.Pattern[bytes]) -> bool:
        return any(b"phalanx_train" in text and name.search(text) for text in map(_read, self._follow_imports()[1]))

    def _follow_imports(self) -> tuple[list[Write], set[Path]]:
        found: list[Write] = []
        in_functions: list[Write] = []  # taken to run last
        imported: set[str] = set()
        visited: set[Path] = set()

        def visit(file: Path) -> None:
            if file in visited or len(visited) >= _MAX_FILES:
                return
            visited.add(file)
            at_top, deferred = _outline(file, stamp_of(file))
            in_functions.extend(deferred)
            for event in at_top:
                if isinstance(event, Write):
                    found.append(event._replace(after=frozenset(imported)))
                    continue
                name = event.lstrip(".")
                imported.update([name, name.partition(".")[0]])
                level = min(len(event) - len(name), len(file.absolute().parents))
                if not name.startswith("phalanx_"):
                    for module in _locate(name, [file.absolute().parents[level - 1]] if level else self._roots):
                        visit(module)

        for file in self._files:
            visit(file)
        found = [write._replace(before=frozenset(imported - write.after)) for write in found]
        return found + [write._replace(after=frozenset(imported)) for write in in_functions], visited


def makes_state(command: Sequence[str]) -> bool:
    """Whether a worker's command seems to make a `State`. It may be a wrapper that names the script."""
    is_python = len(command) > 2 and command[1] == "-u"
    scripts = [command[2:]] if is_python else [[each] for each in command if each.endswith(".py")]
    return any(ScriptSource(each).makes_state() for each in scripts)


def _locate(module: str, roots: Sequence[Path]) -> list[Path]:
    """The files that importing `module` runs, as far as they exist."""
    parts = module.split(".")
    for root in roots:
        stems = [root.joinpath(*parts[: length + 1]) for length in range(len(parts))]
        if files := [file for stem in stems for file in (stem / "__init__.py", Path(f"{stem}.py")) if stamp_of(file)]:
            return files
    return []


def _read(file: Path) -> bytes:
    try:
        return file.read_bytes() if file.is_file() and file.stat().st_size <= _MAX_FILE_BYTES else b""
    except (OSError, ValueError):
        return b""


def _parse(file: Path) -> list[ast.stmt]:
    """A file's statements; none if it cannot be read or parsed, since running it will say why."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(_read(file)).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return []


@functools.lru_cache(2 * _MAX_FILES)
def _outline(file: Path, _stamp: object) -> tuple[list[Write | str], list[Write]]:
    """A module's own writes and imports, in order; and the writes in its functions."""
    at_top: list[Write | str] = []
    deferred: list[Write] = []
    pending: list[ast.AST] = list(reversed(_parse(file)))
    while pending:
        node = pending.pop()
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            deferred += (write for inner in ast.walk(node) for write in _writes(inner))
        else:
            at_top += [*_imports(node), *_writes(node)]
            pending += reversed(list(ast.iter_child_nodes(node)))
    return at_top, deferred


def _imports(node: ast.AST) -> list[str]:
    match node:
        case ast.Import(names):
            return [alias.name for alias in names]
        case ast.ImportFrom(module, names, level):
            return ["." * level + ".".join(filter(None, [module, alias.name])) for alias in names]
    return []


def _writes(node: ast.AST) -> Iterator[Write]:
    match node:
        case ast.Assign(targets, value):
            for target in targets:
                if isinstance(target, ast.Subscript) and _is_environ(target.value):
                    yield from _write(target.slice, value)
        case ast.Call(ast.Attribute(owner, "setdefault"), [key, value]) if _is_environ(owner):
            yield from (write for write in _write(key, value) if not write.variable or write.variable not in os.environ)
        case ast.Call(ast.Attribute(owner, "update"), arguments, keywords) if _is_environ(owner):
            for argument in arguments:
                if isinstance(argument, ast.Dict):
                    for name, value in zip(argument.keys, argument.values, strict=True):
                        yield from _write(name, value)
                else:
                    yield Write(None, None)
            for keyword in keywords:
                yield from _write(ast.Constant(keyword.arg), keyword.value)
        case ast.Call(ast.Name("load_dotenv") | ast.Attribute(_, "load_dotenv")):
            yield Write(None, None)


def _is_environ(node: ast.AST) -> bool:
    return "environ" in (getattr(node, "attr", None), getattr(node, "id", None))


def _write(key: ast.AST | None, value: ast.AST) -> Iterator[Write]:
    if (variable := _literal(key)) and "=" not in variable:
        yield Write(variable, _literal(value))
    else:
        yield Write(None, None)


def _literal(node: ast.AST | None) -> str | None:
    value = node.value if isinstance(node, ast.Constant) else None
    return value if isinstance(value, str) and value.isprintable() else None
