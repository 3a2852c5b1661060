"""The flags of `phalanx k8s render`, and its YAML or JSON output."""

import json
import logging
import re
from argparse import REMAINDER, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from typing import Any

from phalanx_launcher.k8s.render.objects import SCHEDULERS
from phalanx_launcher.util.arguments import whole
from phalanx_train.errors import ExitCode

log = logging.getLogger(__name__)

ETCD = "etcd://" + ",".join(f"phalanx-etcd-{member}.phalanx-etcd.phalanx-system.svc:2379" for member in range(3))

_EXAMPLE = "example: phalanx k8s render --name gpt --image IMAGE --nodes 4 --spares 1 --gpus 8 -- --tp 8 train.py"

# Values are checked by the API server's rules, so that a mistake shows before anything is applied.
_LABEL = r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?"
_SUBDOMAIN = rf"(?=[^/=:]{{1,253}}($|[/=:])){_LABEL}(\.{_LABEL})*"
_VALUE = r"[A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?"
_KEY = rf"({_SUBDOMAIN}/)?{_VALUE}"


def _matching(pattern: str, expected: str) -> Callable[[str], str]:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII | re.DOTALL):
            raise ArgumentTypeError(f"{text[:80]!r} is not {expected}")
        return text

    return check


_service_name = _matching(rf"(?=[a-z]){_LABEL}", "up to 63 lower-case letters, digits and hyphens, a letter first")
_namespace = _matching(_LABEL, "up to 63 lower-case letters, digits and hyphens")
_object_name = _matching(_SUBDOMAIN, "a name of lower-case letters, digits, hyphens and dots")
_image = _matching(r"[A-Za-z0-9\[][-\w./:@\[\]]*", "an image's name")
_quantity = _matching(r"(\d{1,15}(\.\d{1,9})?|\.\d{1,9})([KMGTPE]i|[mkMGTPE])?", "a quantity such as 8, 500m or 64Gi")
_node_counts = _matching(r"\d{1,4}(:\d{1,4})?", "N or MIN:MAX")
_variable = _matching(r"[A-Za-z_]\w*=.*", "NAME=VALUE")
_label = _matching(rf"{_KEY}=({_VALUE})?", "a label's KEY=VALUE")
_label_value = _matching(_VALUE, "up to 63 letters, digits, hyphens, underscores and dots")
_annotation = _matching(rf"{_KEY}=.*", "an annotation's KEY=VALUE")
_label_key = _matching(_KEY, "a label's or a taint's key")
_label_keys = _matching(rf"{_KEY}(,{_KEY})*", "labels' keys with commas between")
_resource = _matching(rf"{_SUBDOMAIN}/{_VALUE}=\d{{1,9}}", "DOMAIN/NAME=COUNT")
_mount = _matching(rf"{_SUBDOMAIN}:/[^:]+", "CLAIM:/PATH")


def register(parser: ArgumentParser) -> None:
    """Add the command's flags to its parser."""
    parser.description = "Write a JobSet in which only a dead pod is replaced, with the objects that it needs."
    parser.epilog = _EXAMPLE

    def add(flag: str, kind: Any, metavar: str, explanation: str, **options: Any) -> None:
        parser.add_argument(f"--{flag}", type=kind, metavar=metavar, help=explanation, **options)

    def repeated(flag: str, kind: Any, metavar: str, explanation: str) -> None:
        add(flag, kind, metavar, f"{explanation}; may be repeated", action="append", default=[])

    add("name", _service_name, "NAME", "the JobSet's", required=True)
    add("namespace", _namespace, "NAME", "default: `default`", default="default")
    add("image", _image, "IMAGE", "it holds phalanx-run and the script", required=True)
    add("nodes", _node_counts, "N|MIN:MAX", "the pods that train (default 1)", default="1")
    add("spares", whole(0, 1024), "N", "further pods, as hot spares (default 0)", default=0)
    add("max-replacements", whole(0, 10**6), "N", "of each pod, disruptions aside (default 10000)", default=10_000)
    add("gpus", whole(0, 1024), "N", "for each pod, with a worker on each (default 0: one worker)", default=0)
    add("cpu", _quantity, "QUANTITY", "each pod's request")
    add("memory", _quantity, "QUANTITY", "each pod's request and limit; checkpoints count towards it")
    repeated("resource", _resource, "NAME=COUNT", "another device for each pod, such as a NIC")
    repeated("resource-claim", _object_name, "TEMPLATE", "devices for each pod, from a ResourceClaimTemplate")
    repeated("label", _label, "KEY=VALUE", "a label for each pod")
    repeated("annotation", _annotation, "KEY=VALUE", "an annotation for each pod, such as a second network's")
    add("priority-class", _object_name, "NAME", "the pods' PriorityClass")
    add("runtime-class", _object_name, "NAME", "the pods' RuntimeClass")
    add("etcd", str, "URL", "etcd://H:P,H:P or etcds:// (default: the one that k8s/ installs)", default=ETCD)
    add("etcd-ca-secret", _object_name, "SECRET", "its ca.crt is what etcd's certificate is checked against")
    add("etcd-cert-secret", _object_name, "SECRET", "its tls.crt and tls.key are the client's certificate")
    add("etcd-user-secret", _object_name, "SECRET", "its username and password are etcd's user")
    add("job-secret", _object_name, "SECRET", "its token is PHALANX_SECRET (default: one that the cluster fills)")
    add("cold-dir", str, "PATH|URL", "the cold tier: a bucket, or a folder on a --volume")
    repeated("volume", _mount, "CLAIM:/PATH", "mount a PersistentVolumeClaim")
    repeated("env", _variable, "NAME=VALUE", "set a variable")
    repeated("env-secret", _object_name, "SECRET", "set a variable for each of its keys")
    repeated("pull-secret", _object_name, "SECRET", "for the image's registry")
    repeated("node-selector", _label, "KEY=VALUE", "use only Nodes with this label")
    repeated("tolerate", _label_key, "KEY", "a taint that neither keeps a pod off a Node nor drains it")
    add("topology-levels", _label_keys, "KEY,KEY", "the Node labels that give the fabric, widest first")
    add("user", whole(1, 2**31 - 1), "UID", "whom the pods run as (default 1000)", default=1000)
    add("service-account", _object_name, "NAME", "use this one, and write no RBAC")
    add("probe-port", whole(1024, 65535), "PORT", "default: 29490", default=29490)
    parser.add_argument("--share-nodes", action="store_true", help="let two of the job's pods run on one Node")
    parser.add_argument("--no-network-policy", action="store_true", help="let any pod connect to the job's")
    parser.add_argument("--no-disruption-budget", action="store_true", help="let a drain evict several pods at once")
    add("queue", _label_value, "NAME", "have Kueue admit the job, from this LocalQueue; it needs a --cold-dir")
    add("queue-priority", _label_value, "NAME", "Kueue's WorkloadPriorityClass")
    add("require-topology", _label_key, "KEY", "the Node label within one domain of which Kueue must put the pods")
    add("prefer-topology", _label_key, "KEY", "the same, but Kueue may go wider")
    parser.add_argument("--scheduler", choices=SCHEDULERS, help="have this scheduler start the pods as a PodGroup")
    add("scheduler-name", _object_name, "NAME", "the pods' schedulerName, if it is not the usual one")
    add("volcano-queue", _object_name, "NAME", "the PodGroup's queue (default: `default`)")
    parser.add_argument("--gang", action="store_true", help="have the gang controller admit and place the pods")
    add("gang-policy", _object_name, "NAME", "the gang's TopologyPolicy")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("command", nargs=REMAINDER, metavar="-- ...", help="phalanx-run's flags, and the script")
    parser.set_defaults(run=_run)


def _run(flags: Namespace) -> ExitCode:
    from phalanx_launcher.k8s.render.manifests import manifests
    from phalanx_launcher.k8s.render.request import request_of  # it imports torch

    objects = manifests(request_of(flags))
    if not (flags.cpu or flags.memory):
        log.warning("without --cpu or --memory the pods are BestEffort, and the first that a Node evicts")
    listed = {"apiVersion": "v1", "kind": "List", "items": objects}
    print(json.dumps(listed, indent=2) + "\n" if flags.json else _as_yaml(objects), end="")
    return ExitCode.SUCCESS


def _as_yaml(objects: list[dict[str, Any]]) -> str:
    import yaml

    class Dumper(yaml.SafeDumper):
        def ignore_aliases(self, data: object) -> bool:
            return True

    def text(dumper: Dumper, value: str) -> yaml.Node:
        """Quote more than PyYAML would, since Kubernetes reads y, 1e3 and 0o7 as booleans and numbers."""
        plain = re.fullmatch(r"[A-Za-z/][-\w./]+", value, re.ASCII)
        return dumper.represent_scalar("tag:yaml.org,2002:str", value, style=None if plain else '"')

    Dumper.add_representer(str, text)
    return yaml.dump_all(objects, Dumper=Dumper, sort_keys=False, width=1 << 30)
