"""Whether the scheduler would let a pod onto a node."""

import re
from collections.abc import Mapping

from phalanx_launcher.k8s.gang.model import KubeNode, Needs, Requirement, Taint, Term, Toleration

_WHOLE = re.compile(r"[+-]?[0-9]{1,19}")


def objection(machine: KubeNode, needs: Needs, used: Mapping[str, int]) -> str:
    """Why not, in words that follow a number of nodes; "" if it would."""
    selected = all(machine.labels.get(key) == value for key, value in needs.selector)
    if not selected or (needs.terms and not any(_matches(machine, term) for term in needs.terms)):
        return "not selected by the pods"
    if machine.cordoned:
        return "cordoned"
    if not machine.ready:
        return "not ready"
    for taint in machine.taints:
        if taint.effect != "PreferNoSchedule" and not any(_tolerates(each, taint) for each in needs.tolerations):
            return f"tainted with {taint.key}"
    for resource, amount in needs.requests:
        if amount > machine.allocatable.get(resource, 0) - used.get(resource, 0):
            return f"short of {resource}"
    return ""


def _tolerates(toleration: Toleration, taint: Taint) -> bool:
    if toleration.effect not in ("", taint.effect) or toleration.key not in ("", taint.key):
        return False
    return toleration.operator == "Exists" or (toleration.operator in ("", "Equal") and toleration.value == taint.value)


def _matches(machine: KubeNode, term: Term) -> bool:
    """An empty term matches no node."""
    tests = [_holds(each, machine.labels.get(each.key)) for each in term.match_expressions]
    tests += [_holds(each, machine.name) for each in term.match_fields]  # the name is the only field allowed
    return bool(tests) and all(tests)


def _holds(requirement: Requirement, value: str | None) -> bool:
    match requirement.operator, requirement.values:
        case "In", values:
            return value in values
        case "NotIn", values:
            return value not in values
        case "Exists", _:
            return value is not None
        case "DoesNotExist", _:
            return value is None
        case "Gt" | "Lt" as operator, (bound,) if value and _WHOLE.fullmatch(value) and _WHOLE.fullmatch(bound):
            return int(value) > int(bound) if operator == "Gt" else int(value) < int(bound)
    return False
