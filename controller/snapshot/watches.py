"""Reads the cluster into a snapshot: through watches for the controller, or once for a command."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

from api import Json, kinds, labels
from api.kinds import Kind
from controller.kube.cache import Cache
from controller.kube.client import ApiError, Client
from controller.snapshot.clock import Clock, now
from controller.snapshot.heartbeats import LeaseReader
from controller.snapshot.job_watch import JobWatch
from controller.snapshot.node import trim_node
from controller.snapshot.pod import trim_pod
from controller.snapshot.pod_events import with_causes
from controller.snapshot.policy import trim_policy, with_mirror
from controller.snapshot.snapshot import Settings, Snapshot
from controller.snapshot.sources import Sources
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
# Read whole, since what another operator or the admin made has no label of ours.
_UNLABELLED = (kinds.DAEMON_SET, kinds.CONFIG_MAP, kinds.CLAIM_TEMPLATE)
_KUBEVIRT = (kinds.KUBEVIRT, kinds.HYPERCONVERGED, kinds.HYPERCONVERGED_BETA)
_READERS = 4


class _Definition(NamedTuple):
    uid: str = ""
    version: str = ""


def _trim_definition(crd: Json) -> _Definition:
    return _Definition(crd["metadata"]["uid"], crd["metadata"]["resourceVersion"])


def _crd_name(kind: Kind) -> str:
    return f"{kind.plural}.{kind.group}"


class _Shape(NamedTuple):
    """What differs between the versions and distributions of a custom kind."""

    spec_fields: frozenset[str] = frozenset()
    namespaced: bool = False


def _shape(crd: Json, kind: Kind) -> _Shape:
    fields = frozenset(
        name
        for version in crd["spec"]["versions"]
        if f"{kind.group}/{version['name']}" == kind.api_version
        for name in version["schema"]["openAPIV3Schema"].get("properties", {}).get("spec", {}).get("properties", {})
    )
    return _Shape(fields, crd["spec"]["scope"] == "Namespaced")


class Cluster:
    def __init__(self, client: Client, settings: Settings, sources: Sources) -> None:
        self._client, self.settings, self._sources, namespace = client, settings, sources, settings.namespace
        self.policies = Cache(client, kinds.POLICY, lambda obj: with_mirror(trim_policy(obj), settings.mirror))
        self.policies.rereads = True
        self.nodes = Cache(client, kinds.NODE, trim_node)
        self.pods = Cache(client, kinds.POD, partial(trim_pod, recognisers=sources.recognisers), namespace=namespace)
        self._kept = [
            Cache(
                client,
                each.kind,
                each.trim,
                namespace="" if each.all_namespaces else namespace,
                fieldSelector=each.field_selector,
            )
            for each in sources.watches
        ]
        self._crds: Cache[_Definition] = Cache(client, kinds.CRD, _trim_definition, metadata_only=True)
        self.objects: dict[Kind, Cache[Json]] = {kind: Cache(client, kind, dict) for kind in _KUBEVIRT}
        for kind in kinds.CHILDREN:
            selector = "" if kind in (*_UNLABELLED, *sources.loader_kinds) else f"{labels.MANAGED_BY}={labels.OPERATOR}"
            scope = "" if kind == kinds.LOCAL_QUEUE else namespace
            self.objects[kind] = Cache(client, kind, dict, namespace=scope, labelSelector=selector)
        typed: list[Cache[Any]] = [self.policies, self.nodes, self.pods, *self._kept]
        self._caches = {cache.kind: cache for cache in (*typed, self._crds, *self.objects.values())}
        # By kind: its CRD's version, and its shape.
        self._shapes: dict[Kind, tuple[str, _Shape]] = {}
        self.jobs, self.leases = JobWatch(client), LeaseReader(client)
        self.read_workloads = WorkloadReader(client, namespace, sources).read

    def watch(self, on_change: Callable[[], None], on_policy_change: Callable[[], None], watch_seconds: int) -> None:
        def on_crd_change() -> None:
            for cache in self._caches.values():
                if cache.served is False:
                    cache.nudge()
            on_change()

        self.jobs.notify = self.leases.notify = on_change
        threading.Thread(target=self.leases.run, name="leases", daemon=True).start()
        for cache in self._caches.values():
            cache.notify = {kinds.CRD: on_crd_change, kinds.POLICY: on_policy_change}.get(cache.kind, on_change)
            threading.Thread(target=cache.run, args=(watch_seconds,), name=cache.kind.plural, daemon=True).start()

    def read_once(self) -> None:
        def read(cache: Cache[Any]) -> None:
            try:
                cache.list()
            except ApiError as error:
                if error.status == 0 or (cache.kind in _ESSENTIAL and error.status != 404):
                    raise
                cache.fail(error)

        with ThreadPoolExecutor(_READERS, "list") as pool:
            list(pool.map(read, self._caches.values()))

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
        caches = [self._caches[kind] for kind in (*_ESSENTIAL, *self._sources.loader_kinds)]
        return Clock(now(), max(cache.steady_since for cache in caches), max(cache.served_since for cache in caches))

    def _served(self, kind: Kind) -> bool | None:
        served = self._caches[kind].served
        # A 404 from a server that is starting, or from a proxy, is not a loader's absence while its CRD may exist.
        if served is False and kind in self._sources.loader_kinds:
            return None if not self._crds.served or self._crds.get(_crd_name(kind)) else False
        return served

    def _read_shape(self, kind: Kind) -> _Shape:
        version = (self._crds.get(_crd_name(kind)) or _Definition()).version
        known, shape = self._shapes.get(kind, ("", _Shape()))
        if version and version != known:
            crd = self._client.get(kinds.CRD.path(name=_crd_name(kind)))
            shape = _shape(crd, kind) if crd else _Shape()
            self._shapes[kind] = version, shape
        return shape

    def snapshot(self) -> Snapshot:
        # Whether a kind is served is read before its objects, so that a kind that has just arrived is not seen empty.
        served = {kind: self._served(kind) for kind in self._caches}
        policies = self.policies.snapshot()
        # Before the nodes and pods, which must be no older than the Lease that vouches for them.
        heartbeats = self.leases.snapshot()
        kept: dict[Kind, dict[str, Any]] = {cache.kind: cache.snapshot() for cache in self._kept}
        return Snapshot(
            settings=self.settings,
            served=served,
            read_errors={kind: cache.error for kind, cache in self._caches.items() if served[kind] is None},
            policies=policies,
            nodes=self.nodes.snapshot(),
            pods=with_causes(self.pods.snapshot(), kept.get(kinds.EVENT, {}).values()),
            kept=kept,
            watched_jobs=self.jobs.snapshot(),
            heartbeats=heartbeats,
            objects={kind: cache.snapshot() for kind, cache in self.objects.items()},
            definition_uid=(self._crds.get(_crd_name(kinds.POLICY)) or _Definition()).uid,
            namespaced=frozenset(kind for kind in kinds.EITHER_SCOPE if self._read_shape(kind).namespaced),
            spec_fields={
                schema.kind: self._read_shape(schema.kind).spec_fields
                for schema in self._sources.schemas
                if any(schema.needed_by(policy.spec) for policy in policies.values())
            },
        )
