"""The controller's requests and watches of the API server. k8s/controller/ grants these, and no more."""

import asyncio
import contextlib
import logging
import os
import ssl
from collections.abc import AsyncIterable, Callable
from typing import Any, Generic, TypeVar

import httpx2
import msgspec
import yaml
from lightkube import ALL_NS, AsyncClient, ConfigError, KubeConfig
from lightkube.generic_resource import (
    GenericGlobalResource,
    GenericNamespacedResource,
    create_api_info,
    create_global_resource,
    create_namespaced_resource,
)
from lightkube.models.meta_v1 import DeleteOptions, ObjectMeta, Preconditions
from lightkube.resources.core_v1 import Pod as PodResource
from lightkube.types import PatchType

from phalanx_launcher.config.gang_api import GROUP, LEVELS_ANNOTATION, NODE_ANNOTATION, VERSION
from phalanx_launcher.config.pod_identity import account_folder
from phalanx_launcher.k8s.gang.model import GangClaim, Pod, Requirement, Term
from phalanx_launcher.k8s.gang.objects import Json
from phalanx_train.errors import UsageError

T = TypeVar("T")

PAGE = 100  # objects; a Node can be 50 KB
_TIMEOUT = 30.0
_NAME = "phalanx-gang-controller"

# httpx breaks a watch's lines at U+0085, which any annotation may hold; a list then reads the object whole.
FAILURES = httpx2.HTTPError, ssl.SSLError, msgspec.DecodeError, ConfigError
log = logging.getLogger(__name__)


_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0
_ABSENT_PAUSE = 30.0
_WATCH_SECONDS = 120  # a connection that has died in silence looks like one with no changes


# Plain mappings, since with lightkube's models one object that they cannot read would fail a whole list.
class Nodes(GenericGlobalResource):
    """The resource of Nodes."""

    _api_info = create_api_info("", "v1", "Node", "nodes")


class Pods(GenericNamespacedResource):
    """The resource of Pods."""

    _api_info = create_api_info("", "v1", "Pod", "pods")


class Events(GenericNamespacedResource):
    """The resource of Events."""

    _api_info = create_api_info("", "v1", "Event", "events")


Claims = create_namespaced_resource(GROUP, VERSION, "GangClaim", "gangclaims")
Policies = create_global_resource(GROUP, VERSION, "TopologyPolicy", "topologypolicies")
DeviceClasses = create_global_resource("resource.k8s.io", "v1", "DeviceClass", "deviceclasses")
Slices = create_global_resource("resource.k8s.io", "v1", "ResourceSlice", "resourceslices")
Sets = create_namespaced_resource("leaderworkerset.x-k8s.io", "v1", "LeaderWorkerSet", "leaderworkersets")


def code_of(error: BaseException) -> int:
    """The HTTP status; 0 if there was no answer."""
    if not isinstance(error, httpx2.HTTPStatusError):
        return 0
    return getattr(getattr(error, "status", None), "code", 0) or (error.response.status_code if error.response else 0)


def explain(error: BaseException) -> str:
    """An error in one line."""
    return str(error).partition("\n")[0] or type(error).__name__


class ApiServer:
    """The controller's client of the Kubernetes API server."""

    def __init__(self, kubeconfig: str | None) -> None:
        """Without a `kubeconfig`, as the pod's service account: never as whoever ~/.kube/config happens to name."""
        if not kubeconfig and "KUBERNETES_SERVICE_HOST" not in os.environ:
            raise UsageError("this is not a pod; give --kubeconfig")
        try:
            config = (
                KubeConfig.from_file(kubeconfig) if kubeconfig else KubeConfig.from_service_account(account_folder())
            ).get()
            if not config or not config.user:
                raise ConfigError("its context has no user")
            self._client: Any = AsyncClient(config, timeout=httpx2.Timeout(_TIMEOUT), field_manager=_NAME)
        except (ConfigError, OSError, LookupError, TypeError, AttributeError, ValueError, yaml.YAMLError) as error:
            raise UsageError(f"cannot use {kubeconfig or 'the service account'}: {explain(error)}") from None

    async def aclose(self) -> None:
        """Close the connections."""
        await self._client.close()

    async def read(self, kind: Any, keep: Callable[[Json], T | None], **where: Any) -> tuple[dict[str, T], str]:
        """List a kind. Returns what `keep` makes of each object, by uid, and the version to watch from."""
        pages = self._client.list(kind, chunk_size=PAGE, **(_everywhere(kind) | where))
        kept = {each["metadata"]["uid"]: item async for each in pages if (item := keep(each)) is not None}
        return kept, pages.resourceVersion

    def watch(self, kind: Any, version: str) -> AsyncIterable[tuple[str, Json]]:
        """The changes to a kind after `version`, each as its type and its object."""
        return self._client.watch(kind, resource_version=version, **_everywhere(kind))  # type: ignore[no-any-return]

    async def pin(self, pod: Pod, node: str, levels: tuple[str, ...]) -> None:
        """Pin a pod and lift its gate, in one write. A gated pod's terms may only be added to, unless empty."""
        name = Requirement("metadata.name", "In", (node,))
        terms = [
            term if term == Term() else Term(term.match_expressions, (*term.match_fields, name))
            for term in pod.needs.terms
        ] or [Term(match_fields=(name,))]
        required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
        annotations = {NODE_ANNOTATION: node, LEVELS_ANNOTATION: ",".join(levels) or None}
        patch = {
            "metadata": {"resourceVersion": pod.version, "annotations": annotations},
            "spec": {"schedulingGates": None, "affinity": {"nodeAffinity": required}},
        }
        await self._client.patch(Pods, pod.name, patch, namespace=pod.namespace, patch_type=PatchType.MERGE)

    async def release(self, pod: Pod) -> None:
        """Lift a pod's gate without pinning it."""
        patch = {"metadata": {"resourceVersion": pod.version}, "spec": {"schedulingGates": None}}
        await self._client.patch(Pods, pod.name, patch, namespace=pod.namespace, patch_type=PatchType.MERGE)

    async def evict(self, pod: Pod) -> None:
        """Evict a pod. Unlike a deletion, that marks it as disrupted, which a Job's failure policy can ignore."""
        options = DeleteOptions(preconditions=Preconditions(uid=pod.uid))
        eviction = PodResource.Eviction(metadata=ObjectMeta(name=pod.name), deleteOptions=options)
        await self._client.create(eviction, pod.name, namespace=pod.namespace)

    async def set_status(self, claim: GangClaim, status: object) -> None:
        """Merge `status` into a claim's, unless the claim has changed since it was read."""
        patch = {"metadata": {"resourceVersion": claim.version}, "status": status}
        await self._client.patch(
            Claims.Status, claim.name, patch, namespace=claim.namespace, patch_type=PatchType.MERGE
        )

    async def create_event(
        self, claim: GangClaim, key: str, reason: str, message: str, warning: bool, timestamp: str
    ) -> None:
        """Create an Event on a claim. It is named by `key`, so that two replicas make only one."""
        subject = {"apiVersion": f"{GROUP}/{VERSION}", "kind": "GangClaim", "name": claim.name, "uid": claim.uid}
        event = Events(metadata=ObjectMeta(name=f"{claim.uid}.{key}.{reason}".lower(), namespace=claim.namespace))
        event.update(
            involvedObject=subject | {"namespace": claim.namespace},
            type="Warning" if warning else "Normal",
            reason=reason,
            message=message,
            source={"component": _NAME},
            firstTimestamp=timestamp,
            lastTimestamp=timestamp,
            count=1,
        )
        try:
            await self._client.create(event)
        except httpx2.HTTPStatusError as error:
            if code_of(error) != httpx2.codes.CONFLICT:
                raise


class Reflector(Generic[T]):
    """A local copy of one kind of Kubernetes object, which a watch keeps current."""

    def __init__(self, server: ApiServer, kind: Any, keep: Callable[[Json], T | None], changed: Callable[[], None]):
        self.items: dict[str, T] = {}
        """By uid: what `keep` makes of each object."""
        self.current = False
        self.changes = 0
        self._server, self._kind, self._keep, self._changed = server, kind, keep, changed
        self._last_warning = ""

    async def run(self) -> None:
        """List, then watch, and list again after any failure.

        lightkube would go on from an expired version without a list, and so miss the deletions in between.
        """
        pause = _FIRST_PAUSE
        while True:
            try:
                self.items, version = await self._server.read(self._kind, self._keep)
                self.current = True
                self._notify()
                while True:
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(_WATCH_SECONDS):
                            async for event, changed in self._server.watch(self._kind, version):
                                self._apply(event, changed)
                                version, pause = changed["metadata"]["resourceVersion"], _FIRST_PAUSE
                                self._last_warning = ""
                    pause = _FIRST_PAUSE
            except FAILURES as error:
                await asyncio.sleep(max(pause, self._on_failure(error)))
                pause = min(2 * pause, _LONGEST_PAUSE)

    def _on_failure(self, error: BaseException) -> float:
        """Returns the least time to wait before the next list."""
        self.current = False
        self._report(error)
        return 0.0

    def _report(self, error: BaseException) -> None:
        if code_of(error) == httpx2.codes.GONE:  # its version is too old, so a new list is needed
            log.debug("the watch of %s has expired", self._kind.__name__)
        elif self._last_warning != (warning := explain(error)):
            self._last_warning = warning
            log.warning("cannot follow %s, and will try again: %s", self._kind.__name__, warning)

    def _apply(self, event: str, changed: Json) -> None:
        uid, item = changed["metadata"]["uid"], None if event == "DELETED" else self._keep(changed)
        if item == self.items.get(uid):
            return
        if item is None:
            del self.items[uid]
        else:
            self.items[uid] = item
        self._notify()

    def _notify(self) -> None:
        self.changes += 1
        self._changed()


class OptionalReflector(Reflector[T]):
    """A copy of a kind that the cluster may lack, or the account may not read. Its failures hold nothing up."""

    def _on_failure(self, error: BaseException) -> float:
        code = code_of(error)
        if code == httpx2.codes.NOT_FOUND:
            self.items = {}
        else:
            self._report(error)
        self.current = True
        self._notify()
        return _ABSENT_PAUSE if code in (httpx2.codes.NOT_FOUND, httpx2.codes.FORBIDDEN) else 0.0


def _everywhere(kind: Any) -> dict[str, str]:
    return {"namespace": ALL_NS} if issubclass(kind, GenericNamespacedResource) else {}
