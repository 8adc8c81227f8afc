"""What every part of planning is given: one policy, the cluster and the time. Nothing here can be changed."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, wraps
from typing import Concatenate, ParamSpec, TypeVar

from api import Json, crd, kinds, labels
from api.kinds import Kind
from controller.objects.manifests import manifest
from controller.snapshot.clock import Clock
from controller.snapshot.policy import Policy, names_of
from controller.snapshot.problem import Problem
from controller.snapshot.snapshot import Snapshot
from controller.stored.digests import content_hash

# Stands for the policy in objects that several policies use, and that go with the last of them. No id begins so.
SHARED = "Shared"
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


@dataclass(frozen=True, eq=False)
class PlanContext:
    policy: Policy
    snapshot: Snapshot
    clock: Clock

    @cached_property
    def bare(self) -> "PlanContext":
        """The policy and the installation alone: no status, node, pod, object or time.

        It is the same object from pass to pass until one of those changes. What `memoized` functions see.
        """
        snapshot, policy = self.snapshot, self.policy
        inputs = (
            [value for name, value in vars(policy).items() if name != "status"],
            *(snapshot.settings, dict(snapshot.served), snapshot.definition_uid),
        )

        def strip() -> PlanContext:
            installation = Snapshot(snapshot.settings, served=dict(snapshot.served))
            installation.definition_uid = snapshot.definition_uid
            return PlanContext(replace(policy, status={}), installation, Clock(0))

        return snapshot.memo.get((PlanContext, policy.name), inputs, strip)

    @cached_property
    def names(self) -> labels.Names:
        return names_of(self.policy.name, self.snapshot.settings.namespace)

    @cached_property
    def other_policies(self) -> list[labels.Names]:
        others = (name for name in self.snapshot.policies if name != self.policy.name)
        return [names_of(name, self.names.namespace) for name in others]

    def make(self, kind: Kind, name: str, *, owned: bool = True, shared: bool = False, **fields: object) -> Json:
        """A manifest with our labels. What has to outlast the policy's deletion is not `owned`."""
        obj = manifest(kind, name, self.names.namespace, **fields)
        obj["metadata"]["labels"] = {
            labels.MANAGED_BY: labels.OPERATOR,
            labels.POLICY: SHARED if shared else self.names.id,
        }
        if owned and not shared and self.policy.uid and not (self.policy.deleting or self.policy.orphaning):
            obj["metadata"]["ownerReferences"] = [self.policy.owner | {"controller": True}, *self._second_owner(kind)]
        return obj

    def _second_owner(self, kind: Kind) -> list[Json]:
        """Foreground deletion would take all of a policy's objects at once, but spares any with another owner."""
        if kind == kinds.POD or not (uid := self.snapshot.definition_uid):
            return []
        return [{"apiVersion": kinds.CRD.api_version, "kind": kinds.CRD.name, "name": crd.NAME, "uid": uid}]

    def lacks(self, kind: Kind, if_absent: Problem) -> Problem | None:
        """Why an API that the policy asks for cannot be used. None if it can."""
        served = self.snapshot.served.get(kind, False)
        if served is None:
            error = self.snapshot.read_errors.get(kind, "")
            return Problem("APIUnavailable", f"{kind.plural}.{kind.group} cannot be read: {error}")
        return None if served else if_absent

    def pausable(self, keys: list[str]) -> frozenset[str]:
        """Of these node labels, those whose change would unload no driver."""
        selecting = {key for policy in self.snapshot.policies.values() if keys for key in policy.spec.selector}
        return frozenset(key for key in keys if not key.startswith((labels.PREFIX, labels.KMM_PREFIX))) - selecting

    @property
    def pull_secrets(self) -> Json:
        secret = self.policy.spec.pull_secret
        return {"imagePullSecrets": [secret.dump()]} if secret else {}

    @property
    def push_secret(self) -> str:
        """Empty if there is none."""
        module = self.policy.spec.kernel_module
        return module.push_secret.name if module and module.push_secret else ""

    @property
    def build_node_selector(self) -> dict[str, str]:
        module = self.policy.spec.kernel_module
        return module.build_node_selector if module else {}

    @property
    def tolerations(self) -> list[Json]:
        ours = [{"key": key, "operator": "Exists"} for key in (labels.UPGRADING_TAINT, *labels.STARTUP_TAINTS)]
        return [*(toleration.dump() for toleration in self.policy.spec.tolerations), *ours]

    @property
    def own_loader_account(self) -> str:
        return self.names.child("module-loader")

    @property
    def loader_account(self) -> str:
        module = self.policy.spec.kernel_module
        return (module and module.service_account_name) or self.own_loader_account

    @cached_property
    def image_access(self) -> str:
        """Changes with the credentials by which driver images are pulled."""
        return _image_access(self)

    def pod_labels(self, role: str, driver: str = "") -> dict[str, str]:
        return {labels.POLICY: self.names.id, labels.COMPONENT: role, **({labels.DRIVER: driver} if driver else {})}

    def daemon_set(
        self, name: str, selector: dict[str, str], pod: Json, strategy: Json, *, config: str = "", owned: bool = True
    ) -> Json:
        metadata = {"labels": selector, **({"annotations": {labels.CONFIG_HASH: config}} if config else {})}
        template = {"metadata": metadata, "spec": pod}
        spec = {"selector": {"matchLabels": selector}, "updateStrategy": strategy, "template": template}
        return self.make(kinds.DAEMON_SET, name, owned=owned, spec=spec)


def memoized(
    work_out: Callable[Concatenate[PlanContext, _Arguments], _Result],
) -> Callable[Concatenate[PlanContext, _Arguments], _Result]:
    """Keeps a function's result from pass to pass, for as long as the policy and the arguments stay the same.

    The function is given the `bare` context, so it cannot come to depend on anything that would leave its result stale.
    """

    @wraps(work_out)
    def recall(context: PlanContext, /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        bare = context.bare
        return context.snapshot.memo.get((work_out, bare), (args, kwargs), lambda: work_out(bare, *args, **kwargs))

    return recall


@memoized
def _image_access(context: PlanContext) -> str:
    return content_hash([context.pull_secrets, context.loader_account])
