"""Refuses a class or a generator of the script's that prefetches from `state.batches`, a step ahead of training.

The batch that it holds at a commit counts as trained on, so a resume would leave it out.
"""

import ast

from phalanx_train.errors import StateError
from phalanx_train.worker.checks.loops import Loop
from phalanx_train.worker.checks.source import ScriptAnalysis, ValueOrigin
from phalanx_train.worker.checks.syntax import called, key_of, targets_in, walk
from phalanx_train.worker.checks.updates import assigned


def check(loops: list[Loop], source: ScriptAnalysis) -> None:
    """Refuse a prefetcher that feeds a loop around the commit. One in an evaluation is allowed."""
    for node in source.nodes():
        if called(node) == "batches" and source.origin(node) & ValueOrigin.BATCHES and _precedes(node, loops, source):
            for function, _ in (each for argument in _passed_as(node, source) for each in source.receivers(argument)):
                wrapper = source.parent(function) if function.name == "__init__" else function
                is_ahead = _yields_the_one_before(wrapper) or _returns_the_one_before(wrapper)
                if is_ahead and isinstance(wrapper, ast.ClassDef | ast.FunctionDef):
                    raise StateError(
                        f"`{wrapper.name}` takes from state.batches one batch ahead of training, and a resume would "
                        f"leave that batch out. Wrap the loader, and not its batches: "
                        f"`for batch in state.batches({wrapper.name}(loader)):`, and keep any call of set_epoch"
                    )


def _precedes(node: ast.AST, loops: list[Loop], source: ScriptAnalysis) -> bool:
    """Whether it is in a loop's header, or assigned to a variable earlier in the function that has the loop."""
    statement, function = source.enclosing(node, ast.stmt), source.enclosing(node, ast.FunctionDef)
    return any(
        statement is loop.node
        or (
            isinstance(statement, ast.Assign)
            and statement.lineno < loop.node.lineno
            and source.enclosing(loop.node, ast.FunctionDef) is function
        )
        for loop in loops
    )


def _passed_as(node: ast.AST, source: ScriptAnalysis) -> list[ast.AST]:
    """The call, with `iter` or `tqdm` around it; or the variable that it is assigned to, in the same function."""
    while (parent := source.parent(node)) and called(parent) in ("iter", "tqdm"):
        node = parent
    if not isinstance(parent, ast.Assign):
        return [node]
    function, names = source.enclosing(parent, ast.FunctionDef), assigned(parent)
    reads = (each for each in source.nodes() if isinstance(each, ast.Name) and each.id in names)
    return [each for each in reads if source.enclosing(each, ast.FunctionDef) is function]


def _yields_the_one_before(wrapper: ast.AST | None) -> bool:
    """Whether it has a loop like `for ahead in batches: yield held; held = ahead`."""
    for loop in (each for each in walk([wrapper] if wrapper else []) if isinstance(each, ast.For)):
        fetched = set(targets_in(loop.target))
        stores = [each for each in walk(loop.body) if isinstance(each, ast.Assign)]
        for given in (each for each in walk(loop.body) if isinstance(each, ast.Yield)):
            fresh = {name for each in stores if each.lineno <= given.lineno for name in assigned(each)}
            held = set(map(key_of, ast.walk(given))) - fresh - fetched
            if any(held & set(assigned(each)) and key_of(each.value) in fetched for each in stores):
                return True
    return False


def _returns_the_one_before(wrapper: ast.AST | None) -> bool:
    """Whether it does `batch = self.ahead; self.preload()`, where `preload` sets `self.ahead = next(...)`."""
    methods = [each for each in getattr(wrapper, "body", []) if isinstance(each, ast.FunctionDef)]
    for preload in methods:
        fetches = (each for each in ast.walk(preload) if isinstance(each, ast.Assign) and called(each.value) == "next")
        held = {key for each in fetches for key in targets_in(each.targets[0]) if key.startswith(".")}
        for method in methods:
            nodes = [each for each in ast.walk(method) if isinstance(each, ast.Assign | ast.Call)]
            reads = [each for each in nodes if isinstance(each, ast.Assign) and held & set(targets_in(each.value))]
            calls = [each for each in nodes if called(each) == preload.name]
            if any(read.lineno < call.lineno for read in reads for call in calls):
                return True
    return False
