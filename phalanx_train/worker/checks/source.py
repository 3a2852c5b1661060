"""Static analysis of the training script's source, to learn which of its variables a resume restores.

It goes by names and ignores control flow, so it errs towards believing that a variable depends on the checkpoint.
"""

import ast
import enum
import functools
import inspect
import linecache
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from types import FrameType, FunctionType
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader

from phalanx_train.compat.deepspeed import COUNTERS, is_engine
from phalanx_train.worker.checks.objects import ScriptObjects
from phalanx_train.worker.checks.syntax import UNKNOWN, called, is_logging, key_of, targets_in, value_of, walk
from phalanx_train.worker.contents.holdings import SCALARS
from phalanx_train.worker.contents.tensors import is_plain
from phalanx_train.worker.contents.weights import tensors_in
from phalanx_train.worker.exemptions import is_untracked
from phalanx_train.worker.script_code import is_installed, stack

_COUNTS = re.compile(r"t?range|count|epochs")
_EFFECTS = re.compile(r"\w*save\w*|dump|open|write_(text|bytes)|backward|\w*seed\w*|rand\w*|shuffle|choice|multinomial")
_SEEKS = re.compile(
    r"(?i).*(skip|seek|start|resume|offset|advance|consume|forward|subset|select|sampler|dataset|loader).*"
)
_CALLED_IMPLICITLY = re.compile(r"forward|__(call|iter|next|getitem)__")  # by Python or torch, and not by name
_ORDERS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE)
Node = TypeVar("Node", bound=ast.AST)


class ValueOrigin(enum.Flag):
    """What the value of an expression is computed from."""

    NONE = 0
    STEP = enum.auto()  # state.step
    EPOCHS = enum.auto()  # state.epochs, or state.epoch
    BATCHES = enum.auto()  # state.batches
    SAVED = enum.auto()  # a counter, loader or scheduler that is in State; or something that is untracked
    LOADER = enum.auto()  # a DataLoader that is not in State
    RESUMED = STEP | EPOCHS | BATCHES | SAVED


class ScriptAnalysis:
    """The syntax trees of the script's own files, and the origin of each of its variables.

    It reads the files on the stack, and those that define its variables' functions and classes, but no other package's.
    """

    def __init__(self, maker: FrameType, state: object, held: Iterable[object]) -> None:
        """`maker` is the frame that makes the State, and `held` is all that the State saves."""
        self._package = maker.f_globals.get("__name__", "").partition(".")[0]
        self._state = state
        self._saved = list(held)
        self._held = set(map(id, self._saved))
        self._trees: dict[str, ast.Module] = {}
        self._origins: defaultdict[str, ValueOrigin] = defaultdict(lambda: ValueOrigin.NONE)
        self._states: set[str] = set()  # the State's names
        self._receivers: dict[ast.AST, set[tuple[ast.FunctionDef, str]]] = {}  # by argument: function and parameter
        self._definitions: defaultdict[str, list[ast.AST]] = defaultdict(list)  # functions and classes, by name
        self._parents: dict[ast.AST, ast.AST] = {}
        self._read([each for each in stack(maker) if self.is_script(each)])

    @property
    def objects(self) -> ScriptObjects:
        """The search of what the script's variables hold."""
        return ScriptObjects(self.is_script, self.is_own_object, self.is_saved)

    def is_script(self, frame: FrameType) -> bool:
        """Whether the frame runs the script's own code, and not a library's or Phalanx's."""
        return self._is_own(frame.f_globals.get("__name__", ""), frame.f_code.co_filename)

    def tree(self, frame: FrameType) -> ast.Module:
        """The syntax tree of the frame's file, which is empty if the source cannot be read."""
        return self._trees[frame.f_code.co_filename]

    def has_read(self, file: str) -> bool:
        """Whether the file is one of those that are analysed."""
        return file in self._trees

    def parent(self, node: ast.AST) -> ast.AST | None:
        """The node that directly contains this one."""
        return self._parents.get(node)

    def nodes(self) -> Iterable[ast.AST]:
        """Every node of the files that have been read, but for the modules themselves."""
        return self._parents.keys()

    def definitions(self, name: str, kind: type[Node]) -> list[Node]:
        """The functions, or the classes, of this name."""
        return [each for each in self._definitions.get(name, ()) if isinstance(each, kind)]

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        """The nodes that contain this one, innermost first."""
        while node in self._parents:
            yield (node := self._parents[node])

    def enclosing(self, node: ast.AST, kind: type[Node]) -> Node | None:
        """The innermost node of a kind that contains this one."""
        return next((each for each in self.ancestors(node) if isinstance(each, kind)), None)

    def is_saved(self, value: object) -> bool:
        """Whether the State holds this very object, or it is untracked.

        It is false for a scalar: equal numbers may be one object, so only the source can say that one is saved.
        """
        return type(value) not in SCALARS and (id(value) in self._held or is_untracked(value))

    def is_saved_memory(self, value: object) -> bool:
        """Whether the value is a view of a saved tensor, as `weight.data` is."""
        return _storage(value) != 0 and _storage(value) in map(_storage, tensors_in(self._saved))

    def learn(self, frames: list[FrameType]) -> None:
        """Read these frames' files and variables, and propagate origins through assignments and calls."""
        self._read(frames)
        held = self._held
        for name, value in self.objects.variables(frames):
            key = name[name.find(".") :] if "." in name else name
            self.read_definition(value)
            if value is self._state:
                self._states.add(key)
            elif is_engine(value) and id(value) in held:
                for counter in COUNTERS:
                    self._origins[f".{counter}"] |= ValueOrigin.SAVED
            elif issubclass(type(value), torch.nn.Module | torch.optim.Optimizer):
                continue  # or everything that is computed would count as saved
            elif self.is_saved(value):
                self._origins[key] |= ValueOrigin.SAVED
            elif isinstance(value, DataLoader):
                parts = (getattr(value, part, None) for part in ("sampler", "batch_sampler", "dataset"))
                self._origins[key] |= (
                    ValueOrigin.SAVED if any(id(part) in held for part in parts) else ValueOrigin.LOADER
                )
        for each in {type(each.value): each.value for each in self.objects.inner(frames)}.values():
            self.read_definition(each)
        flows = list(self._flows())
        before = None
        while before != (before := dict(self._origins)):
            for keys, value in flows:
                if origin := self.origin(value):
                    for key in keys:
                        self._origins[key] |= origin

    def origin(self, node: ast.AST) -> ValueOrigin:
        """What the value of the expression is computed from."""
        origin = ValueOrigin.NONE
        if called(node) == "State" or isinstance(node, ast.Lambda):
            return origin
        if called(node) == "len":  # a length says nothing about a position
            return origin
        if called(node) == "untracked":
            return ValueOrigin.SAVED
        if called(node).endswith("DataLoader"):
            origin = ValueOrigin.LOADER
        if isinstance(node, ast.Attribute) and key_of(node.value) in self._states:
            kinds = {
                "step": ValueOrigin.STEP,
                "epoch": ValueOrigin.EPOCHS,
                "epochs": ValueOrigin.EPOCHS,
                "batches": ValueOrigin.BATCHES,
            }
            return kinds.get(node.attr, ValueOrigin.NONE)
        if isinstance(node, ast.Call):
            origin |= self._origins.get(f"{called(node)}()", ValueOrigin.NONE)
            if isinstance(node.func, ast.Attribute) and key_of(node.func.value) not in self._states:
                parts = [node.func.value, *node.args, *node.keywords]  # a method's name is no variable's
                return functools.reduce(ValueOrigin.__or__, map(self.origin, parts), origin)
        origin |= self._origins.get(key_of(node) or "", ValueOrigin.NONE)
        return functools.reduce(ValueOrigin.__or__, map(self.origin, ast.iter_child_nodes(node)), origin)

    def follows_step(self, node: ast.AST) -> bool:
        """Whether the expression depends on `state.step` or on something that is saved."""
        return bool(self.origin(node) & (ValueOrigin.STEP | ValueOrigin.SAVED))

    def receivers(self, argument: ast.AST) -> set[tuple[ast.FunctionDef, str]]:
        """The script's own functions that this argument may be passed to, each with its parameter's name."""
        return self._receivers.get(argument, set())

    def arguments(self, function: ast.FunctionDef, parameter: str) -> list[ast.AST]:
        """The expressions that the script may pass for this parameter of one of its functions."""
        return [each for each, receivers in self._receivers.items() if (function, parameter) in receivers]

    def is_trained(self, value: object) -> bool:
        """Whether the State holds the value or its attributes, or it is a group of an optimizer."""
        if type(value) in SCALARS:
            return False
        attributes = getattr(value, "__dict__", UNKNOWN) if self.is_own_object(value) else UNKNOWN
        return id(value) in self._held or id(attributes) in self._held or (type(value) is dict and "params" in value)

    def reached_from(self, block: Iterable[ast.AST]) -> set[ast.AST]:
        """The block's nodes, and those of the script's functions that it may call, directly or not."""
        reached = set(walk(block))
        functions = {each for each in self._parents if isinstance(each, ast.FunctionDef) and each.name != "__init__"}
        while True:
            names = {key.lstrip(".") for each in reached if (key := key_of(each))}
            found = {each for each in functions if each.name in names or _CALLED_IMPLICITLY.fullmatch(each.name)}
            if not found:
                return reached
            functions -= found
            reached |= set(walk(found))

    def mentions(self, word: str) -> bool:
        """Whether the script calls a function or method of this name."""
        return any(called(node) == word for node in self._parents)

    def passes_step_as(self, keyword: str) -> bool:
        """Whether some call has this keyword argument, with a value that depends on the checkpoint."""
        given = (node for node in walk(self._trees.values()) if isinstance(node, ast.keyword) and node.arg == keyword)
        return any(self.origin(node) & ValueOrigin.RESUMED for node in given)

    def skips(self) -> bool:
        """Whether the script skips to its position in its data by itself."""
        return any(self._seeks(node) or self.is_skip(node) for node in walk(self._trees.values()))

    def is_skip(self, node: ast.AST) -> bool:
        """Whether this is like `if index < state.step: continue`."""
        return (
            isinstance(node, ast.If)
            and any(isinstance(each, ast.Continue) for each in node.body)
            and any(self._orders_by_step(each) for each in ast.walk(node.test))
        )

    def matters(self, nodes: Iterable[ast.AST], frame: FrameType) -> bool:
        """Whether running this code may change what is trained, what is drawn or what is saved."""
        return any(self._matters(node, frame) for node in nodes)

    def _matters(self, node: ast.AST, frame: FrameType) -> bool:
        if _EFFECTS.fullmatch(called(node)):
            return True
        if isinstance(node, ast.Call):
            function = value_of(node.func, frame)
            owner = value_of(node.func.value, frame) if isinstance(node.func, ast.Attribute) else None
            if inspect.isfunction(function) and self.has_read(function.__code__.co_filename):
                return True
            if self.is_own_object(owner) or self.is_own_object(function):
                return not is_logging(node)
        value = value_of(node, frame)
        if id(value) in self._held or (type(value) is dict and "params" in value):
            return True
        trains = hasattr(type(value), "state_dict") or isinstance(value, DataLoader)
        return trains or any(self._matters(each, frame) for each in ast.iter_child_nodes(node))

    def _orders_by_step(self, node: ast.AST) -> bool:
        return isinstance(node, ast.Compare) and isinstance(node.ops[0], _ORDERS) and self.follows_step(node)

    def _seeks(self, node: ast.AST) -> bool:
        if isinstance(node, ast.For):  # for _ in range(state.step): next(batches)
            return len(node.body) == 1 and "next" in map(called, walk(node.body)) and self.follows_step(node.iter)
        if isinstance(node, ast.Assign):  # sampler.start = state.step
            target = node.targets[0]
            names = ast.unparse(target.value) if isinstance(target, ast.Attribute) else ""
            return bool(re.search("sampler|data", names)) and bool(self.origin(node.value) & ValueOrigin.STEP)
        if not isinstance(node, ast.Call):
            return False
        if called(node) == "islice":
            return len(node.args) > 2 and self.follows_step(node.args[1])
        arguments = [*node.args, *node.keywords]
        return bool(_SEEKS.fullmatch(called(node))) and any(self.origin(each) & ValueOrigin.STEP for each in arguments)

    def _read(self, frames: list[FrameType]) -> None:
        for frame in frames:
            self._read_file(frame.f_code.co_filename, frame.f_globals)

    def read_definition(self, value: object) -> None:
        """Read the file that defines this function or this object's class, if it is the script's and no model's."""
        if type(value) is FunctionType and self._is_own(value.__module__ or "", value.__code__.co_filename):
            self._read_file(value.__code__.co_filename, value.__globals__)
        elif self.is_own_object(value) and not issubclass(type(value), torch.nn.Module):
            module = sys.modules.get(type(value).__module__)
            if type(value).__module__ != "__main__" and module and module.__file__:
                self._read_file(module.__file__, vars(module))

    def _read_file(self, file: str, variables: dict[str, Any]) -> None:
        if file not in self._trees:
            try:
                tree = ast.parse("".join(linecache.getlines(file, variables)))
            except (SyntaxError, ValueError):  # it has been edited since it started
                tree = ast.Module([], [])
            self._trees[file] = tree
            self._parents |= {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
            for node in ast.walk(tree):
                if isinstance(node, ast.FunctionDef | ast.ClassDef):
                    self._definitions[node.name].append(node)
            made = (node for node in ast.walk(tree) if isinstance(node, ast.Assign) and called(node.value) == "State")
            self._states |= {key for node in made for key in targets_in(node.targets[0])}

    def _flows(self) -> Iterator[tuple[list[str], ast.AST]]:
        """Each expression whose value goes to some names: by assignment, as an argument, or as a result."""
        nodes = list(walk(self._trees.values()))
        functions = defaultdict(list)
        for node in nodes:
            if isinstance(node, ast.FunctionDef):
                owner = self._parents[node]
                called_as = owner.name if node.name == "__init__" and isinstance(owner, ast.ClassDef) else node.name
                functions[called_as].append(node)
                for each in ast.walk(node):
                    if isinstance(each, ast.Return | ast.Yield | ast.YieldFrom) and each.value:
                        yield [f"{node.name}()"], each.value
                    elif isinstance(each, ast.For) and any(isinstance(inner, ast.Yield) for inner in ast.walk(each)):
                        yield [f"{node.name}()"], each.iter
        for node in nodes:
            if isinstance(node, ast.Assign):
                for target in node.targets:
                    yield from _assignments(target, node.value)
            elif isinstance(node, ast.AnnAssign | ast.AugAssign | ast.NamedExpr) and node.value:
                yield targets_in(node.target), node.value
            elif isinstance(node, ast.withitem) and node.optional_vars:
                yield targets_in(node.optional_vars), node.context_expr
            elif isinstance(node, ast.For) and any(_COUNTS.fullmatch(called(each)) for each in ast.walk(node.iter)):
                yield targets_in(node.target)[:1], node.iter
            elif isinstance(node, ast.Call):
                for function in functions.get(called(node), ()):
                    names = [each.arg for each in function.args.posonlyargs + function.args.args if each.arg != "self"]
                    keywords = ((each.arg, each.value) for each in node.keywords if each.arg)
                    for name, argument in (*zip(names, node.args, strict=False), *keywords):
                        self._receivers.setdefault(argument, set()).add((function, name))
                        yield [name], argument

    def is_own_object(self, value: object) -> bool:
        """Whether the value is an instance of one of the script's own classes."""
        name = type(value).__module__
        file = getattr(sys.modules.get(name), "__file__", None)
        return value is not self._state and (name == "__main__" or (file is not None and self._is_own(name, file)))

    def _is_own(self, module: str, file: str) -> bool:
        package = module.partition(".")[0]
        return not package.startswith("phalanx_") and (package == self._package or not is_installed(file))


def _storage(value: object) -> int:
    has_one = isinstance(value, torch.Tensor) and is_plain(value) and not value.is_nested
    return value.untyped_storage().data_ptr() if isinstance(value, torch.Tensor) and has_one else 0


def _assignments(target: ast.AST, value: ast.AST) -> Iterator[tuple[list[str], ast.AST]]:
    if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple) and len(target.elts) == len(value.elts):
        for each, item in zip(target.elts, value.elts, strict=True):
            yield from _assignments(each, item)
    else:
        yield targets_in(target), value
