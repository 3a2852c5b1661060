"""The command line, and the text that it prints."""

import json
import re
from argparse import REMAINDER, ArgumentParser, Namespace
from typing import Any

from phalanx_launcher.k8s.render import values
from phalanx_launcher.util.arguments import whole
from phalanx_train.errors import ExitCode

ETCD = "etcd://" + ",".join(f"phalanx-etcd-{member}.phalanx-etcd.phalanx-system.svc:2379" for member in range(3))

_EXAMPLE = "example: phalanx k8s render --name gpt --image IMAGE --nodes 4 --spares 1 --gpus 8 -- --tp 8 train.py"


def register(parser: ArgumentParser) -> None:
    parser.description = "Write a JobSet in which only a dead pod is replaced, with its Secret, RBAC and NetworkPolicy."
    parser.epilog = _EXAMPLE

    def add(flag: str, kind: Any, metavar: str, explanation: str, **options: Any) -> None:
        parser.add_argument(f"--{flag}", type=kind, metavar=metavar, help=explanation, **options)

    def repeated(flag: str, kind: Any, metavar: str, explanation: str) -> None:
        add(flag, kind, metavar, f"{explanation}; may be repeated", action="append", default=[])

    add("name", values.service_name, "NAME", "the JobSet's", required=True)
    add("namespace", values.namespace, "NAME", "default: `default`", default="default")
    add("image", values.image, "IMAGE", "it holds phalanx-run and the script", required=True)
    add("nodes", values.node_counts, "N|MIN:MAX", "the pods that train (default 1)", default="1")
    add("spares", whole(0, 1024), "N", "further pods, as hot spares (default 0)", default=0)
    add("max-replacements", whole(0, 10**6), "N", "of each pod, disruptions aside (default 10)", default=10)
    add("gpus", whole(0, 1024), "N", "for each pod, with a worker on each (default 0: one worker)", default=0)
    add("cpu", values.quantity, "QUANTITY", "each pod's request")
    add("memory", values.quantity, "QUANTITY", "each pod's request and limit; checkpoints count towards it")
    repeated("resource", values.resource, "NAME=COUNT", "another device for each pod, such as a NIC")
    add("etcd", str, "URL", "etcd://H:P,H:P or etcds:// (default: the one that k8s/ installs)", default=ETCD)
    add("etcd-ca-secret", values.object_name, "SECRET", "its ca.crt is what etcd's certificate is checked against")
    add("etcd-cert-secret", values.object_name, "SECRET", "its tls.crt and tls.key are the client's certificate")
    add("etcd-user-secret", values.object_name, "SECRET", "its username and password are etcd's user")
    add("job-secret", values.object_name, "SECRET", "its token is PHALANX_SECRET (default: one that the cluster fills)")
    add("cold-dir", str, "PATH|URL", "the cold tier: a bucket, or a folder on a --volume")
    repeated("volume", values.mount, "CLAIM:/PATH", "mount a PersistentVolumeClaim")
    repeated("env", values.variable, "NAME=VALUE", "set a variable")
    repeated("env-secret", values.object_name, "SECRET", "set a variable for each of its keys")
    repeated("pull-secret", values.object_name, "SECRET", "for the image's registry")
    repeated("node-selector", values.label, "KEY=VALUE", "use only Nodes with this label")
    repeated("tolerate", values.label_key, "KEY", "a taint that neither keeps a pod off a Node nor drains it")
    add("topology-levels", values.label_keys, "KEY,KEY", "the Node labels that give the fabric, widest first")
    add("user", whole(1, 2**31 - 1), "UID", "whom the pods run as (default 1000)", default=1000)
    add("service-account", values.object_name, "NAME", "use this one, and write no RBAC")
    add("probe-port", whole(1024, 65535), "PORT", "default: 29490", default=29490)
    parser.add_argument("--share-nodes", action="store_true", help="let two of the job's pods run on one Node")
    parser.add_argument("--no-network-policy", action="store_true", help="let any pod connect to the job's")
    parser.add_argument("--gang", action="store_true", help="have the gang controller admit and place the pods")
    add("gang-policy", values.object_name, "NAME", "the gang's TopologyPolicy")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("command", nargs=REMAINDER, metavar="-- ...", help="phalanx-run's flags, and the script")
    parser.set_defaults(run=_run)


def _run(flags: Namespace) -> ExitCode:
    from phalanx_launcher.k8s.render.manifests import manifests
    from phalanx_launcher.k8s.render.order import order_of  # it imports torch

    objects = manifests(order_of(flags))
    listed = {"apiVersion": "v1", "kind": "List", "items": objects}
    print(json.dumps(listed, indent=2) + "\n" if flags.json else _as_yaml(objects), end="")
    return ExitCode.SUCCESS


def _as_yaml(objects: list[dict[str, Any]]) -> str:
    import yaml

    class Dumper(yaml.SafeDumper):
        def ignore_aliases(self, data: object) -> bool:
            return True

    def text(dumper: Dumper, value: str) -> yaml.Node:
        """Kubernetes would take more for a number or a truth value than PyYAML does: y, 1e3, 0o7."""
        plain = re.fullmatch(r"[A-Za-z/][-\w./]+", value, re.ASCII)
        return dumper.represent_scalar("tag:yaml.org,2002:str", value, style=None if plain else '"')

    Dumper.add_representer(str, text)
    return yaml.dump_all(objects, Dumper=Dumper, sort_keys=False, width=1 << 30)
