"""Builds Kubernetes objects as plain dicts."""

from typing import Any

Object = dict[str, Any]

SCHEDULERS = {"volcano": "volcano", "coscheduling": "scheduler-plugins-scheduler", "kubernetes": ""}
"""Those that have PodGroups, each with the `schedulerName` that it is installed under."""


def kube_object(version: str, kind: str, name: str, namespace: str | None, **fields: Any) -> Object:
    """An object of this kind. One that belongs to the whole cluster has no `namespace`."""
    return {"apiVersion": version, "kind": kind, "metadata": without_empty(name=name, namespace=namespace), **fields}


def without_empty(**fields: Any) -> Object:
    """The fields that have a value."""
    return {name: value for name, value in fields.items() if value}
