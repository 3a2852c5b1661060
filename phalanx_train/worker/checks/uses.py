"""Follows a value through the script's source, to tell whether training or a saved file depends on it."""

import ast
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FrameType

from phalanx_train.worker.checks.source import ScriptAnalysis
from phalanx_train.worker.checks.syntax import called, is_logging, key_of, targets_in, value_of, walk
from phalanx_train.worker.checks.updates import added_to, assigned, changed_in_place
from phalanx_train.worker.script_code import stack

_TESTS = (ast.Compare, ast.If, ast.IfExp, ast.UnaryOp, ast.BoolOp)
_SAVES = re.compile(r"\w*save\w*|(safe_)?dump|write_(text|bytes)")
_TIMES = re.compile(r"(^|[._])(times?|elapsed|seconds|durations?)($|_)")  # they differ from run to run anyway


@dataclass
class Owner:
    """An object of one of the script's classes.

    Attributes:
        keys: its variables, as `key_of` gives them.
        functions: the names of the functions on the stack that have it in a variable.
        containers: the lists and dicts of which it is an item, as `key_of` gives them.
        holders: the objects and containers through which the script's variables lead to it, each with its expression.
    """

    value: object
    name: str
    keys: set[str] = field(default_factory=set)
    functions: set[str] = field(default_factory=set)
    containers: set[str] = field(default_factory=set)
    holders: tuple[tuple[str, object], ...] = ()

    def is_meant_by(self, node: ast.AST, source: ScriptAnalysis) -> bool:
        """Whether the expression refers to this object, as far as its name tells."""
        if not isinstance(node, ast.Name | ast.Attribute):
            return isinstance(node, ast.Subscript) and key_of(node) in self.containers
        if key_of(node) == "self":
            return _is_in_class_of(self.value, node, source)
        if self.containers and not self.containers.isdisjoint(map(key_of, walk(_taken_from(node, source)))):
            return True
        if key_of(node) not in self.keys:
            return False
        function = source.enclosing(node, ast.FunctionDef)
        if isinstance(node, ast.Attribute) or function is None or function.name in self.functions:
            return True
        return not any(node.id in assigned(each) for each in ast.walk(function))  # another object of that name


class Uses:
    """One search for the uses of a value, through assignments, arguments and results. It visits a variable once."""

    def __init__(self, source: ScriptAnalysis, frame: FrameType, loop: ast.AST, owner: Owner | None = None) -> None:
        """`loop` is the script's outermost; the code after it is not training. `owner` has the attributes."""
        self._source, self._frame, self._loop, self._owner = source, frame, loop, owner
        self._seen: set[tuple[str, ast.AST | None]] = set()
        self._written: set[ast.AST] = set()
        self._any_receiver: set[str] = set()  # the methods and properties of the owner's holders that return the value

    def of(self, key: str, place: ast.AST | None, item: str | None = None) -> list[ast.expr]:
        """The reads of `key` that affect more than a log.

        `key` is a variable of the function at `place`, an `.attribute` or a `result()`. With `item`, the source of a
        subscript, only that item of the variable counts.
        """
        function = self._source.enclosing(place, ast.FunctionDef) if place and key.isidentifier() else None
        if (key, function) in self._seen:
            return []
        self._seen.add((key, function))
        nodes = ast.walk(function) if function else self._source.nodes()
        reads = (each for each in nodes if isinstance(each, ast.expr) and self._reads(each, key, not function))
        if item:
            reads = (each for each in reads if _item_of(self._source.parent(each)) in (None, item))
        is_time = _TIMES.search(f"{key}_{item or ''}".replace("'", ""))
        return [
            each
            for each in reads
            if (self._matters(each) if self._is_in_training(each) else not is_time and self._is_saved_later(each))
        ]

    def _is_saved_later(self, use: ast.expr) -> bool:
        """Whether a read after the loop puts the value that the loop has left into a file."""
        end, source = getattr(self._loop, "end_lineno", 0), self._source
        block = getattr(source.parent(self._loop), "body", [])
        between = (each for each in block if isinstance(each, ast.Assign) and end < each.lineno)
        is_anew = any((each.end_lineno or 0) < use.lineno and key_of(use) in assigned(each) for each in between)
        return use.lineno > end and not is_anew and self._is_written(use)

    def _is_written(self, use: ast.expr) -> bool:
        """Whether the value goes into a call such as `torch.save`, also through variables and results."""
        *within, statement = _up_to_statement(use, self._source)
        if use in self._written or any(map(is_logging, within)):
            return False
        self._written.add(use)
        if any(_SAVES.fullmatch(called(each)) for each in within):
            return True
        function = self._source.enclosing(use, ast.FunctionDef)
        nodes = [each for each in self._source.nodes() if isinstance(each, ast.Name | ast.Call)]
        if isinstance(statement, ast.Return) and function:
            return any(self._is_written(each) for each in nodes if called(each) == function.name)
        keys = targets_in(statement.targets[0]) if isinstance(statement, ast.Assign) else []
        reads = (each for each in nodes if key_of(each) in keys and each.lineno > use.lineno)
        return any(
            self._source.enclosing(each, ast.FunctionDef) is function and self._is_written(each) for each in reads
        )

    def _reads(self, node: ast.expr, key: str, is_global: bool) -> bool:
        if isinstance(node, ast.Call):
            if key == "__call__()" and self._owner:
                return self._owner.is_meant_by(node.func, self._source)
            if key in self._any_receiver or not (self._owner and isinstance(node.func, ast.Attribute)):
                return f"{called(node)}()" == key
            return f"{called(node)}()" == key and self._owner.is_meant_by(node.func.value, self._source)
        if not isinstance(node, ast.Name | ast.Attribute) or key_of(node) != key or isinstance(node.ctx, ast.Store):
            return False
        if isinstance(node, ast.Attribute):
            is_owners = self._owner is not None and self._owner.is_meant_by(node.value, self._source)
            return is_owners or key in self._any_receiver
        function = self._source.enclosing(node, ast.FunctionDef) if is_global else None
        return function is None or not _is_local(key, function)

    def _is_in_training(self, node: ast.AST) -> bool:
        function = self._source.enclosing(node, ast.FunctionDef)
        is_beside = function is self._source.enclosing(self._loop, ast.FunctionDef)
        return not is_beside or self._loop in self._source.ancestors(node)

    def _matters(self, use: ast.expr) -> bool:
        *within, statement = path = [use, *_up_to_statement(use, self._source)]
        if any(map(is_logging, within)) or any(added_to(each) is use for each in within):
            return False
        if isinstance(statement, ast.Expr) and changed_in_place(statement.value, self._source) is use:
            return False
        for argument, call in itertools.pairwise(path):
            if receivers := self._source.receivers(argument.value if isinstance(argument, ast.keyword) else argument):
                if any(self.of(name, function.body[0]) for function, name in receivers):
                    return True
                if isinstance(statement, ast.Expr) and statement.value is call and called(call) != "step":
                    return False
        return self._depends(statement)

    def _depends(self, statement: ast.AST) -> bool:
        """Whether it matters that this statement has other values, or is run at other times."""
        if isinstance(statement, ast.If):
            branches = statement.orelse if self._is_off(statement.test) else statement.body + statement.orelse
            return any(map(self._depends, branches))
        if isinstance(statement, ast.Break | ast.Continue):
            return True
        if isinstance(statement, ast.Return) and self._loop in self._source.ancestors(statement):
            return True
        if isinstance(statement, ast.Return) and (function := self._source.enclosing(statement, ast.FunctionDef)):
            is_property = "property" in map(key_of, function.decorator_list)
            key = f".{function.name}" if is_property else f"{function.name}()"
            holders = self._owner.holders if self._owner else ()
            is_holders = any(_is_in_class_of(each, function, self._source) for _, each in holders)
            if is_holders and key not in self._any_receiver:
                self._any_receiver.add(key)
                self._seen.discard((key, None))  # a wrapper's method often has the name of the one that it wraps
            return bool(self.of(key, None))
        if isinstance(statement, ast.Expr) and is_logging(statement.value):
            return False
        if isinstance(statement, ast.Assign) and keeps_weights(statement):
            return True
        if isinstance(statement, ast.Assign | ast.AugAssign | ast.Expr):
            targets = getattr(statement, "targets", [getattr(statement, "target", None) or added_to(statement.value)])
            parts = [part for each in targets if each for part in getattr(each, "elts", [each])]
            if parts:
                return any(self._goes_into(part, statement) for part in parts)
        return not isinstance(statement, ast.While | ast.Assert) and self._affects_training(statement)

    def _affects_training(self, node: ast.AST) -> bool:
        """Whether the code matters, also by what its function's parameters stand for while that is not running."""
        names = (each for each in ast.walk(node) if isinstance(each, ast.Name | ast.Attribute))
        values = (value for each in names for value in self._values(each, set()))
        return self._source.matters([node], self._frame) or any(map(self._source.is_trained, values))

    def _values(self, node: ast.AST, seen: set[ast.AST]) -> list[object]:
        """The objects that the expression may be, or may be a part of, as a parameter is of its module."""
        source = self._source
        if node in seen:
            return []
        seen.add(node)
        if isinstance(node, ast.Attribute):
            owners = self._values(node.value, seen)
            return [
                vars(each).get(node.attr) if source.is_own_object(each) and hasattr(each, "__dict__") else each
                for each in owners
            ]
        if not isinstance(node, ast.Name):
            return []
        function = source.enclosing(node, ast.FunctionDef)
        if function is None or not _is_local(node.id, function):
            return [self._frame.f_globals.get(node.id)]
        frames = list(filter(source.is_script, stack(self._frame)))
        for frame in frames:
            if frame.f_code.co_name == function.name and function.lineno <= frame.f_lineno <= (
                function.end_lineno or 0
            ):
                return [frame.f_locals.get(node.id)]
        if node.id == "self":
            return [each for _, each in source.objects.variables(frames) if _is_in_class_of(each, node, source)]
        iterables = (each for each in walk(_taken_from(node, source)) if isinstance(each, ast.Name | ast.Attribute))
        origins = (*source.arguments(function, node.id), *iterables)
        return [value for each in origins for value in self._values(each, seen)]

    def _goes_into(self, target: ast.expr, statement: ast.stmt) -> bool:
        if isinstance(target, ast.Name):
            return bool(self.of(target.id, statement))
        if isinstance(target, ast.Attribute) and self._owner and self._owner.is_meant_by(target.value, self._source):
            return bool(self.of(f".{target.attr}", None))
        if isinstance(target, ast.Subscript) and self._sets_a_group(target):
            return True
        if self._affects_training(target):
            return True
        return isinstance(target, ast.Subscript) and self._goes_into(target.value, statement)

    def _sets_a_group(self, target: ast.Subscript) -> bool:
        loops = (each.iter for each in self._source.ancestors(target) if isinstance(each, ast.For))
        return ".param_groups" in map(key_of, walk([target, *loops]))

    def _is_off(self, test: ast.expr) -> bool:
        """Whether it is an option that is not set, such as `args.dry_run`."""
        if not isinstance(test, ast.Attribute) or value_of(test, self._frame) is not False:
            return False
        stored = (each for each in self._source.nodes() if isinstance(getattr(each, "ctx", None), ast.Store))
        return key_of(test) not in map(key_of, stored)


def is_accumulation_test(use: ast.expr, source: ScriptAnalysis, seen: tuple[ast.expr, ...] = ()) -> bool:
    """Whether the use is like `if (i + 1) % 4 == 0: optim.step()`, or only for a log.

    Such a test comes out the same after a resume from an optimizer's step, even if `i` begins at 0 again.
    """
    *within, statement = _up_to_statement(use, source)
    if any(map(is_logging, within)):
        return True
    if receivers := source.receivers(use):
        reads = (
            each
            for function, name in receivers
            for each in ast.walk(function)
            if isinstance(each, ast.Name) and each.id == name and isinstance(each.ctx, ast.Load)
        )
        return all(each not in seen and is_accumulation_test(each, source, (*seen, use)) for each in reads)
    remainders = (each for each in within if isinstance(each, ast.BinOp) and isinstance(each.op, ast.Mod))
    if not any(isinstance(source.parent(each), _TESTS) for each in remainders):
        return False
    return not isinstance(statement, ast.If) or any(
        called(each) in ("step", "backward", "no_sync", "zero_grad", "commit") or isinstance(each, ast.Continue)
        for each in ast.walk(statement)
    )


def keeps_weights(statement: ast.Assign) -> bool:
    """Whether the assignment is like `best_weights = copy.deepcopy(model.state_dict())`."""
    calls = set(map(called, ast.walk(statement.value)))
    return "state_dict" in calls and bool(calls & {"deepcopy", "clone"})


def _is_in_class_of(value: object, node: ast.AST, source: ScriptAnalysis) -> bool:
    kind = source.enclosing(node, ast.ClassDef)
    return kind is not None and kind.name in (base.__name__ for base in type(value).__mro__)


def _taken_from(name: ast.AST, source: ScriptAnalysis) -> Iterator[ast.expr]:
    """What the `for` loops and comprehensions around the name go through, if it is their variable."""
    for each in source.ancestors(name):
        for loop in [each] if isinstance(each, ast.For) else getattr(each, "generators", ()):
            if key_of(name) in targets_in(loop.target):
                yield loop.iter


def _item_of(node: ast.AST | None) -> str | None:
    return ast.unparse(node.slice) if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant) else None


def _is_local(name: str, function: ast.FunctionDef) -> bool:
    nodes = list(ast.walk(function))
    if any(isinstance(each, ast.Global) and name in each.names for each in nodes):
        return False
    stores = (each.id for each in nodes if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store))
    return name in (*stores, *(each.arg for each in nodes if isinstance(each, ast.arg)))


def _up_to_statement(node: ast.AST | None, source: ScriptAnalysis) -> Iterator[ast.AST]:
    while node and not isinstance(node, ast.stmt) and (node := source.parent(node)):
        yield node
