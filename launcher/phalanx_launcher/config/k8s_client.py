"""The requests that a pod makes of the Kubernetes API server: for its Pod, its Node and its ResourceSlices."""

import contextlib
import os
from collections.abc import AsyncIterator
from typing import Any

from lightkube import ApiError, AsyncClient, KubeConfig
from lightkube.generic_resource import create_global_resource
from lightkube.resources.core_v1 import Node, Pod

from phalanx_launcher.config.pod_identity import PodIdentity, account_folder

Object = dict[str, Any]

_SLICES = [
    create_global_resource("resource.k8s.io", version, "ResourceSlice", "resourceslices")
    for version in ("v1", "v1beta2", "v1beta1")
]


class UnansweredError(Exception):
    """The API server could not be asked, or refused."""

    def __init__(self, reason: str, lasting: bool) -> None:
        super().__init__(reason)
        self.lasting = lasting  # a retry would fail in the same way, and so would the job's other pods


class Client:
    """An agent's read-only client of the API server. Objects come as plain dicts."""

    def __init__(self, api: AsyncClient) -> None:
        self._api = api

    async def pod(self, me: PodIdentity) -> Object:
        """Get this pod's own Pod."""
        if not (me.name and me.namespace):
            raise UnansweredError("this pod's name is unknown", lasting=True)
        return (await self._api.get(Pod, me.name, namespace=me.namespace)).to_dict()

    async def node(self, name: str) -> Object:
        """Get a Node by name."""
        return (await self._api.get(Node, name)).to_dict() | {"kind": "Node"}

    async def slices(self, node: str) -> list[Object]:
        """List a Node's ResourceSlices, in the newest API version that is served; none if there is none."""
        for kind in _SLICES:
            try:
                listed = self._api.list(kind, fields={"spec.nodeName": node})
                return [dict(each, kind="ResourceSlice") async for each in listed]
            except ApiError as error:
                if error.status.code != 404:
                    raise
        return []

    async def watch(self, node: str) -> AsyncIterator[Object | None]:
        """The Node as it is now, and after each change; None once it has been deleted."""
        async for change, each in self._api.watch(Node, fields={"metadata.name": node}):
            yield None if change == "DELETED" else each.to_dict()


@contextlib.asynccontextmanager
async def connected() -> AsyncIterator[Client]:
    """Connect as the pod's service account, never by a kubeconfig or a proxy. Failures raise `UnansweredError`."""
    if not {"KUBERNETES_SERVICE_HOST", "KUBERNETES_SERVICE_PORT"} <= os.environ.keys():
        raise UnansweredError("KUBERNETES_SERVICE_HOST and KUBERNETES_SERVICE_PORT are not both set", lasting=True)
    if not os.access(account_folder() / "token", os.R_OK):
        raise UnansweredError("this pod has no service account's token", lasting=True)
    try:
        api = AsyncClient(KubeConfig.from_service_account(account_folder()), trust_env=False)
        try:
            yield Client(api)
        finally:
            await api.close()
    except UnansweredError:
        raise
    except ApiError as error:
        raise UnansweredError(str(error), lasting=error.status.code == 403) from None
    except Exception as error:  # of TLS, HTTP or JSON: none of them is a reason not to train
        detail = str(error) or type(error).__name__
        raise UnansweredError(f"the API server does not answer: {detail}", lasting=False) from None
