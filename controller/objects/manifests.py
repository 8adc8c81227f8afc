"""What every builder shares: a policy's children and their metadata."""

from dataclasses import dataclass, field
from typing import NamedTuple

import orjson

from api import Json, kinds, labels
from api.kinds import Kind
from controller.snapshot.pod import CHECK, Pod
from controller.snapshot.policy import Policy
from controller.snapshot.problem import Problem
from controller.snapshot.snapshot import Snapshot

# Stands for the policy in objects that several policies use, and that go with the last of them. No id begins so.
SHARED = "Shared"
EVERY_TAINT = [{"operator": "Exists"}]
LOCKED_DOWN = {"allowPrivilegeEscalation": False, "readOnlyRootFilesystem": True, "capabilities": {"drop": ["ALL"]}}


class Child(NamedTuple):
    obj: Json
    # Created if it is missing, but never changed.
    frozen: bool = False


def identity(obj: Json) -> tuple[Kind, str]:
    """An object's kind, and its key in the snapshot."""
    kind, metadata = kinds.BY_NAME[obj["apiVersion"], obj["kind"]], obj["metadata"]
    return kind, f"{metadata['namespace']}/{metadata['name']}" if kind == kinds.LOCAL_QUEUE else metadata["name"]


def content_hash(content: object) -> str:
    return labels.short_hash(orjson.dumps(content).decode(), 12)


def manifest(kind: Kind, name: str, namespace: str = "", **fields: object) -> Json:
    scope = {"namespace": namespace} if kind.namespaced and namespace else {}
    return {"apiVersion": kind.api_version, "kind": kind.name, "metadata": {"name": name, **scope}, **fields}


def rule(group: str, resources: str, verbs: str, **fields: object) -> Json:
    return {"apiGroups": [group], "resources": resources.split(), "verbs": verbs.split(), **fields}


def binding(kind: Kind, role: str, account: str, namespace: str) -> Json:
    subject = {"kind": "ServiceAccount", "name": account, **({"namespace": namespace} if namespace else {})}
    return {"roleRef": {"apiGroup": kind.group, "kind": kind.name, "name": role}, "subjects": [subject]}


def field_env(name: str, path: str) -> Json:
    return {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}


class HostPath(NamedTuple):
    name: str
    path: str
    mount: str = ""
    read_only: bool = False
    create: bool = False

    def volume(self) -> Json:
        return {
            "name": self.name,
            "hostPath": {"path": self.path, **({"type": "DirectoryOrCreate"} if self.create else {})},
        }

    def volume_mount(self) -> Json:
        return {
            "name": self.name,
            "mountPath": self.mount or self.path,
            **({"readOnly": True} if self.read_only else {}),
        }


@dataclass
class Builder:
    """Gathers what one policy wants in one pass."""

    policy: Policy
    snapshot: Snapshot
    names: labels.Names
    children: list[Child] = field(default_factory=list)
    create_pods: list[Json] = field(default_factory=list)
    delete_pods: list[Pod] = field(default_factory=list)
    errors: list[Problem] = field(default_factory=list)
    # Worth an Event, but not wrong.
    notes: list[Problem] = field(default_factory=list)

    def make(self, kind: Kind, name: str, *, owned: bool = True, shared: bool = False, **fields: object) -> Json:
        """What teardown needs is not `owned`, since foreground deletion would take it first."""
        obj = manifest(kind, name, self.names.namespace, **fields)
        obj["metadata"]["labels"] = {
            labels.MANAGED_BY: labels.OPERATOR,
            labels.POLICY: SHARED if shared else self.names.id,
        }
        if owned and not shared and self.policy.uid and not self.policy.deleting:
            obj["metadata"]["ownerReferences"] = [self.policy.owner | {"controller": True}]
        return obj

    def add(self, obj: Json, *, frozen: bool = False) -> None:
        self.children.append(Child(obj, frozen))

    def served(self, kind: Kind, otherwise: Problem) -> bool:
        """Whether an API that the policy asks for is there. Reports it if not."""
        served = self.snapshot.served.get(kind, False)
        if served is None:
            error = self.snapshot.read_errors.get(kind, "")
            otherwise = Problem("APIUnavailable", f"{kind.plural}.{kind.group} cannot be read: {error}")
        if not served and otherwise not in self.errors:
            self.errors.append(otherwise)
        return bool(served)

    @property
    def pull_secrets(self) -> Json:
        secret = self.policy.spec.pull_secret
        return {"imagePullSecrets": [secret.dump()]} if secret else {}

    @property
    def tolerations(self) -> list[Json]:
        ours = [{"key": key, "operator": "Exists"} for key in (labels.UPGRADING_TAINT, labels.STARTUP_TAINT)]
        return [*(toleration.dump() for toleration in self.policy.spec.tolerations), *ours]

    @property
    def own_loader_account(self) -> str:
        return self.names.child("module-loader")

    @property
    def loader_account(self) -> str:
        module = self.policy.spec.kernel_module
        return (module and module.service_account_name) or self.own_loader_account

    def pod_labels(self, role: str, driver: str = "") -> dict[str, str]:
        return {labels.POLICY: self.names.id, labels.COMPONENT: role, **({labels.DRIVER: driver} if driver else {})}

    def daemon_set(
        self, name: str, selector: dict[str, str], pod: Json, strategy: Json, *, config: str = "", owned: bool = True
    ) -> Json:
        metadata = {"labels": selector, **({"annotations": {labels.CONFIG_HASH: config}} if config else {})}
        template = {"metadata": metadata, "spec": pod}
        spec = {"selector": {"matchLabels": selector}, "updateStrategy": strategy, "template": template}
        return self.make(kinds.DAEMON_SET, name, owned=owned, spec=spec)

    def run_once(self, name: str, role: str, node: str, pod: Json) -> None:
        spec = pod | {"nodeName": node, "restartPolicy": "Never"}
        obj = self.make(kinds.POD, name, owned=role == CHECK, spec=spec)
        obj["metadata"]["labels"] |= self.pod_labels(role)
        self.create_pods.append(obj)


def rolling(max_unavailable: int | str) -> Json:
    return {"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": max_unavailable}}
