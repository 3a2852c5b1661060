"""A node's GPUs and rails, from DRA ResourceSlices. They hold no NVLink domain and no place in the fabric."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from phalanx_train.topology.readers import rails
from phalanx_train.topology.readers.survey import Survey
from phalanx_train.topology.readers.values import dig, fields, flag, items, number, refusal, text
from phalanx_train.topology.tree import natural

_GPU_DRIVER = "gpu.nvidia.com"


@dataclass
class _Devices:
    source: object
    gpus: dict[str, dict[str, str]] = field(default_factory=dict)  # by name: its attributes
    nics: dict[str, dict[str, str]] = field(default_factory=dict)
    mig: bool = False


def read(slices: Sequence[Any], survey: Survey) -> None:
    nodes: dict[str, _Devices] = {}
    for each in _newest(slices, survey):
        driver, owner = _driver(each), _owner(each)
        for device in items(dig(each, "spec", "devices"), "devices"):
            details = dig(device, "basic") or device
            attributes, name = _attributes(details), text(dig(device, "name"), "a device's name")
            kind = attributes.get("type", "").lower() if driver in (_GPU_DRIVER, "") else ""
            if kind not in ("gpu", "mig") and not flag(attributes.get("rdma")):
                continue
            if not (node := text(dig(details, "nodeName"), "nodeName") or owner):
                raise refusal(each, "this ResourceSlice has no spec.nodeName")
            devices = nodes.setdefault(node, _Devices(each))
            if kind == "mig":
                devices.mig = True
            else:
                (devices.gpus if kind == "gpu" else devices.nics)[name] = attributes
    assumed = []
    for node, devices in nodes.items():
        survey.add([node], devices.source, slots=len(devices.gpus))
        survey.add([node], devices.source, rails=_rails(devices))
        if devices.gpus and not survey.node(node).rails:
            assumed.append(node)
    survey.notice_of([node for node in nodes if nodes[node].mig], "MIG devices are not counted as GPUs")
    survey.notice_of(assumed, rails.ASSUMED)


def _newest(slices: Sequence[Any], survey: Survey) -> Iterator[Any]:
    """While a driver updates a pool, slices of two generations exist."""
    pools: dict[tuple[str, str], dict[int, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for each in slices:
        pool = text(dig(each, "spec", "pool", "name"), "a pool's name") or _owner(each)
        pools[_driver(each), pool][number(dig(each, "spec", "pool", "generation"), "generation")].append(each)
    for (driver, pool), generations in pools.items():
        newest = generations[max(generations)]
        if len(newest) < (whole := number(dig(newest[0], "spec", "pool", "resourceSliceCount"), "resourceSliceCount")):
            survey.notice(newest[0], f"only {len(newest)} of the {whole} slices of {driver}'s pool {pool} are given")
        yield from newest


def _driver(resource_slice: object) -> str:
    return text(dig(resource_slice, "spec", "driver"), "driver").lower()


def _owner(resource_slice: object) -> str:
    owners = items(dig(resource_slice, "metadata", "ownerReferences"), "ownerReferences")
    names = (dig(owner, "name") for owner in owners if text(dig(owner, "kind"), "kind").lower() == "node")
    return text(dig(resource_slice, "spec", "nodeName") or next(names, None), "nodeName")


def _attributes(device: object) -> dict[str, str]:
    """By name, in lower case and without its domain. Each is a mapping from its type to its value."""
    return {
        key.rpartition("/")[2]: str(value)
        for key, typed in fields(dig(device, "attributes"), "attributes").items()
        for value in fields(typed, key).values()
    }


def _rails(devices: _Devices) -> tuple[str, ...]:
    by_root = defaultdict(list)
    for name, nic in _in_pci_order(devices.nics):
        if root := nic.get("pcieroot"):
            by_root[root].append(nic.get("rdmadevice") or nic.get("ifname") or name)
    return rails.share([by_root[gpu.get("pcieroot", "")] for _, gpu in _in_pci_order(devices.gpus)])


def _in_pci_order(devices: dict[str, dict[str, str]]) -> list[tuple[str, dict[str, str]]]:
    def address(name: str) -> str:
        return (devices[name].get("pcibusid") or devices[name].get("pciaddress", "")).lower()

    return [(name, devices[name]) for name in sorted(devices, key=lambda name: (address(name), natural(name)))]
