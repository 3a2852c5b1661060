"""All that a pod asks of the API server: its own Pod, its Node, and that Node's ResourceSlices."""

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
    def __init__(self, reason: str, lasting: bool) -> None:
        super().__init__(reason)
        self.lasting = lasting  # asking again would get the same, as would the job's other pods


class Client:
    def __init__(self, api: AsyncClient) -> None:
        self._api = api

    async def pod(self, me: PodIdentity) -> Object:
        if not (me.name and me.namespace):
            raise UnansweredError("this pod's name is unknown", lasting=True)
        return (await self._api.get(Pod, me.name, namespace=me.namespace)).to_dict()

    async def node(self, name: str) -> Object:
        return (await self._api.get(Node, name)).to_dict() | {"kind": "Node"}

    async def slices(self, node: str) -> list[Object]:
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
    """As the pod's service account and in no other way: not by a kubeconfig, nor through a proxy."""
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
