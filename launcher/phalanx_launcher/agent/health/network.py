"""The probe of the node's network links."""

import contextlib
from collections.abc import Iterator
from pathlib import Path


class Ports:
    """The sensor for Ethernet and InfiniBand ports that were up and have gone down."""

    def __init__(self, root: Path) -> None:
        self._classes = root / "sys/class"
        self._were_up: set[str] = set()

    def check(self) -> str:
        """The ports that have gone down, or ""."""
        ports = dict(sorted([*self._interfaces(), *self._infiniband()]))
        # One that has vanished is forgotten: it was renamed, or given to a container.
        self._were_up = {name for name, up in ports.items() if up or name in self._were_up}
        down = [name for name, up in ports.items() if not up and name in self._were_up]
        return f"the link is down on {', '.join(down)}" if down else ""

    def _interfaces(self) -> Iterator[tuple[str, bool]]:
        """Each physical interface, and whether it is up. A virtual one has no `device`."""
        for folder in (device.parent for device in self._classes.glob("net/*/device")):
            bonded = (folder / "master/bonding").is_dir()  # then the bond's other ports can stand in
            if state := _read((folder / "master" if bonded else folder) / "operstate"):
                yield folder.name, state not in ("down", "lowerlayerdown", "notpresent")

    def _infiniband(self) -> Iterator[tuple[str, bool]]:
        """Each physical InfiniBand port, and whether it is up.

        This folder shows other containers' virtual functions too. A RoCE port is among the interfaces.
        """
        for port in self._classes.glob("infiniband/*/ports/*"):
            adapter = port.parent.parent
            physical = (adapter / "device").exists() and not (adapter / "device/physfn").exists()
            if physical and _read(port / "link_layer") != "Ethernet" and (state := _read(port / "state")):
                yield f"{adapter.name} port {port.name}", "ACTIVE" in state


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text(errors="replace").strip()
    return ""
