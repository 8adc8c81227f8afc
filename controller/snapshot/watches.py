"""Reads the cluster into a snapshot: through watches for the controller, or once for a command."""

import threading
import time
from collections.abc import Callable
from typing import Any

from api import Json, kinds, labels
from api.kinds import Kind
from controller.kube.cache import Cache
from controller.kube.client import ApiError, Client
from controller.snapshot import kmm, workload
from controller.snapshot.clock import Clock
from controller.snapshot.node import trim_node
from controller.snapshot.pod import trim_pod
from controller.snapshot.policy import trim_policy
from controller.snapshot.snapshot import Settings, Snapshot, trim_slice
from controller.snapshot.workload_reader import WorkloadReader

# Nothing is decided unless all of these can be read.
_ESSENTIAL = (
    kinds.POLICY,
    kinds.NODE,
    kinds.POD,
    kinds.DAEMON_SET,
    kinds.REVISION,
    kinds.SERVICE_ACCOUNT,
    kinds.CONFIG_MAP,
)
# Read whole, since what Intel's operator or the admin made has no label of ours.
_UNLABELLED = (kinds.DAEMON_SET, kinds.CONFIG_MAP, kinds.MODULE, kinds.CLAIM_TEMPLATE)
_KUBEVIRT = (kinds.KUBEVIRT, kinds.HYPERCONVERGED, kinds.HYPERCONVERGED_BETA)
_MODULE_CRD = f"{kinds.MODULE.plural}.{kinds.MODULE.group}"


class Cluster:
    def __init__(self, client: Client, settings: Settings) -> None:
        self._client, self._settings, namespace = client, settings, settings.namespace
        self.policies = Cache(client, kinds.POLICY, trim_policy)
        self.nodes = Cache(client, kinds.NODE, trim_node)
        self.pods = Cache(client, kinds.POD, trim_pod, namespace=namespace)
        self._node_modules = Cache(client, kinds.NODE_MODULES, kmm.trim_node_modules)
        self._images = Cache(client, kinds.MODULE_IMAGES, kmm.trim_image_states, namespace=namespace)
        self._slices = Cache(
            client, kinds.RESOURCE_SLICE, trim_slice, fieldSelector=f"spec.driver={workload.GPU_DRIVER}"
        )
        self._crds: Cache[str] = Cache(
            client, kinds.CRD, lambda crd: crd["metadata"]["resourceVersion"], metadata_only=True
        )
        self.objects: dict[Kind, Cache[Json]] = {kind: Cache(client, kind, dict) for kind in _KUBEVIRT}
        for kind in kinds.CHILDREN:
            selector = "" if kind in _UNLABELLED else f"{labels.MANAGED_BY}={labels.OPERATOR}"
            scope = "" if kind == kinds.LOCAL_QUEUE else namespace
            self.objects[kind] = Cache(client, kind, dict, namespace=scope, labelSelector=selector)
        typed: list[Cache[Any]] = [self.policies, self.nodes, self.pods, self._node_modules, self._images, self._slices]
        self._caches = {cache.kind: cache for cache in (*typed, self._crds, *self.objects.values())}
        self._dra_support = ("", False)
        self.read_workloads = WorkloadReader(client, namespace).read

    def watch(self, on_change: Callable[[], None], on_policy_change: Callable[[], None], watch_seconds: int) -> None:
        def on_crd_change() -> None:
            for cache in self._caches.values():
                if cache.served is False:
                    cache.nudge()
            on_change()

        for cache in self._caches.values():
            cache.notify = {kinds.CRD: on_crd_change, kinds.POLICY: on_policy_change}.get(cache.kind, on_change)
            threading.Thread(target=cache.run, args=(watch_seconds,), name=cache.kind.plural, daemon=True).start()

    def read_once(self) -> None:
        for cache in self._caches.values():
            try:
                cache.list()
            except ApiError as error:
                if error.status == 0 or (cache.kind in _ESSENTIAL and error.status != 404):
                    raise
                cache.fail(error)

    @property
    def answered(self) -> bool:
        return all(cache.answered.is_set() for cache in self._caches.values())

    @property
    def blindness(self) -> str:
        """Why nothing can be decided, if so."""
        broken = (self._caches[kind] for kind in _ESSENTIAL if not self._caches[kind].served)
        return next((f"{cache.kind.plural} cannot be read: {cache.error}" for cache in broken), "")

    @property
    def last_fault(self) -> float:
        """When a kind that still cannot be read was lost."""
        return max((cache.served_since for cache in self._caches.values() if cache.served is None), default=0)

    @property
    def last_change(self) -> float:
        """When any kind last came or went."""
        return max(cache.served_since for cache in self._caches.values())

    def clock(self) -> Clock:
        caches = [self._caches[kind] for kind in (*_ESSENTIAL, *kinds.KMM)]
        return Clock(now(), max(cache.steady_since for cache in caches), max(cache.served_since for cache in caches))

    def _served(self, kind: Kind) -> bool | None:
        served = self._caches[kind].served
        # A 404 from a server that is starting, or from a proxy, is not KMM's absence while its CRD may exist.
        if served is False and kind in kinds.KMM:
            return None if not self._crds.served or self._crds.get(f"{kind.plural}.{kind.group}") else False
        return served

    def _supports_dra(self) -> bool:
        version = self._crds.get(_MODULE_CRD) or ""
        if version and version != self._dra_support[0]:
            crd = self._client.get(kinds.CRD.path(name=_MODULE_CRD))
            self._dra_support = version, crd is not None and kmm.supports_dra(crd)
        return self._dra_support[1]

    def snapshot(self) -> Snapshot:
        # Whether a kind is served is read before its objects, so that a kind that has just arrived is not seen empty.
        served = {kind: self._served(kind) for kind in self._caches}
        policies = self.policies.snapshot()
        return Snapshot(
            settings=self._settings,
            served=served,
            read_errors={kind: cache.error for kind, cache in self._caches.items() if served[kind] is None},
            policies=policies,
            nodes=self.nodes.snapshot(),
            pods=self.pods.snapshot(),
            node_modules=self._node_modules.snapshot(),
            image_states=self._images.snapshot(),
            slices=self._slices.snapshot(),
            objects={kind: cache.snapshot() for kind, cache in self.objects.items()},
            kmm_supports_dra=any(p.spec.operands_managed_by == "KMM" for p in policies.values())
            and self._supports_dra(),
        )


def now() -> float:
    return round(time.time(), 3)
