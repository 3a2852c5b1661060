"""Reads single nodes of a script's syntax tree: their names, their targets and their present values."""

import ast
import inspect
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol

import torch

from phalanx_train.compat.modules import submodule_slots

_LOGS = re.compile(
    r"_?(print\w*|log|log_\w+|display)|debug|info|warn(ing)?|write|add_\w*(scalar|text)s?|set_(description|postfix)\w*"
)
_EVALUATED_BACKWARDS = (ast.Assign, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
UNKNOWN = object()


class Namespaces(Protocol):
    """A frame, or what stands for one."""

    @property
    def f_locals(self) -> Mapping[str, Any]:
        """Its local variables."""

    @property
    def f_globals(self) -> Mapping[str, Any]:
        """Its global ones."""


def called(node: ast.AST) -> str:
    """The name of the function or method, if the node is a call; else an empty string."""
    function = node.func if isinstance(node, ast.Call) else None
    return function.attr if isinstance(function, ast.Attribute) else getattr(function, "id", "")


def key_of(node: ast.AST) -> str | None:
    """The name by which a value is tracked: `x` for a variable, `.x` for an attribute, its container's for an item."""
    if isinstance(node, ast.Subscript | ast.Starred):
        return key_of(node.value)
    return f".{node.attr}" if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else None


def targets_in(target: ast.AST) -> list[str]:
    """The keys of what an assignment's or a loop's target sets, through any unpacking."""
    if isinstance(target, ast.Tuple | ast.List):
        return [key for each in target.elts for key in targets_in(each)]
    return [key] if (key := key_of(target)) else []


def value_of(node: ast.AST, frame: Namespaces) -> object:
    """The value in the frame of a variable or of its attribute, found without running any code; or `UNKNOWN`."""
    if isinstance(node, ast.Name):
        return frame.f_locals.get(node.id, frame.f_globals.get(node.id, UNKNOWN))
    return attribute_of(value_of(node.value, frame), node.attr) if isinstance(node, ast.Attribute) else UNKNOWN


def attribute_of(owner: object, name: str) -> object:
    """An attribute or a submodule, found without running any code; or `UNKNOWN`."""
    if isinstance(owner, torch.nn.Module) and name in submodule_slots(owner):
        return submodule_slots(owner)[name]
    return UNKNOWN if owner is UNKNOWN else inspect.getattr_static(owner, name, UNKNOWN)


def walk(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """`ast.walk` of several nodes."""
    return (each for node in nodes for each in ast.walk(node))


def names_in_order(nodes: list[ast.stmt] | list[ast.AST]) -> Iterator[ast.Name]:
    """The names as they are evaluated: a value before its target, and a comprehension's `for` before its item."""
    for node in nodes:
        if isinstance(node, ast.Name):
            yield node
        children = list(ast.iter_child_nodes(node))
        yield from names_in_order(children[::-1] if isinstance(node, _EVALUATED_BACKWARDS) else children)


def is_logging(node: ast.AST) -> bool:
    """Whether the node is a call that, by its name, only prints or logs."""
    return bool(_LOGS.fullmatch(called(node)))
