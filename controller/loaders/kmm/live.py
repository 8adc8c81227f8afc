"""KMM's API, and one policy's Module, as they are in the cluster."""

from collections.abc import Iterator

from api import Json, kinds, labels
from api.v1alpha1.kernel_module import canonical
from controller.loaders.kmm.module import container_of
from controller.loaders.kmm.modules import controller_of, kernel_modules_of, runs_a_plugin
from controller.loaders.kmm.reading import FINALIZER, KMM, Entry, NodeModule, NodeModules
from controller.objects.context import PlanContext
from controller.snapshot.clock import parse_time
from controller.snapshot.pod import Pod
from controller.snapshot.policy import Policy, names_of
from controller.snapshot.problem import Problem
from controller.snapshot.snapshot import Snapshot

NOT_INSTALLED = Problem("KMMNotInstalled", "KMM is not installed in the cluster.")
_FINALIZER_SECONDS = 5
# A shorter refusal of the Module would put new nodes on the DaemonSets, only to reload them under KMM.
_REFUSAL_SECONDS = 30
_NOTHING = NodeModule()


def is_someone_elses(policy: Policy, snapshot: Snapshot) -> bool:
    """Whether the name of the policy's Module is taken by one that cannot be adopted in place."""
    names, spec = names_of(policy.name, snapshot.settings.namespace), policy.spec.kernel_module
    if not (module := snapshot.get(kinds.MODULE, names.module)):
        return False
    if module["metadata"].get("labels", {}).get(labels.MANAGED_BY) == labels.OPERATOR:
        return False
    if any(owner["kind"] == kinds.POLICY.name for owner in module["metadata"].get("ownerReferences", ())):
        return False
    loads_the_same = spec is not None and canonical(spec.module_name) in kernel_modules_of(module)
    if loads_the_same and not runs_a_plugin(module) and not controller_of(module):
        return False
    # An adoption that has begun goes on, whatever edit comes in between.
    return not any(node.state(names).driver.loader == KMM for node in snapshot.nodes.values())


class LiveKMM:
    def __init__(self, context: PlanContext) -> None:
        self.context, snapshot = context, context.snapshot
        # Exactly one of these three is true.
        self.unreadable = any(snapshot.served.get(kind, False) is None for kind in kinds.KMM)
        self.served = not self.unreadable and bool(snapshot.served.get(kinds.MODULE))
        self.absent = not self.unreadable and not self.served
        self.name_is_taken = is_someone_elses(context.policy, snapshot)
        # Empty if the policy has no Module.
        self.module: Json = {} if self.name_is_taken else snapshot.get(kinds.MODULE, context.names.module) or {}
        self.spec: Json = self.module.get("spec", {})
        self.container = container_of(self.module)
        self.version: str = self.container.get("version", "")
        self._configs: dict[str, NodeModules] = {} if self.name_is_taken else snapshot.kept.get(kinds.NODE_MODULES, {})
        self._key = context.names.namespace, context.names.module

    @property
    def read_error(self) -> str:
        return next(filter(None, map(self.context.snapshot.read_errors.get, kinds.KMM)), "")

    @property
    def is_being_deleted(self) -> bool:
        return "deletionTimestamp" in self.module.get("metadata", {})

    @property
    def is_working(self) -> bool:
        """Whether KMM's controller has taken up the Module. Its finalizer is the only sign of that."""
        return FINALIZER in self.module.get("metadata", {}).get("finalizers", ()) and not self.is_being_deleted

    @property
    def is_unversioned(self) -> bool:
        """Whether the Module has a driver and no version, as those of Intel's operator do."""
        return bool(self.container) and not self.version

    def may_yet_answer(self) -> bool:
        """Whether the Module is too new for KMM's silence to mean anything."""
        context = self.context
        if self.module:
            created = parse_time(self.module["metadata"]["creationTimestamp"])
            return not context.clock.passed(created + _FINALIZER_SECONDS)
        refusal = context.snapshot.refusals.get(context.policy.name, {}).get(f"Module {context.names.module}")
        return not refusal or not context.clock.passed(refusal.since + _REFUSAL_SECONDS)

    def lacks_its_pull_secret(self, pod: Pod) -> bool:
        """Whether one of KMM's pods cannot pull its image, and was made before the Module had its present secret."""
        secret = self.spec.get("imageRepoSecret", {}).get("name")
        return bool(
            secret and pod.waiting and pod.waiting.reason == "ImagePullFailed" and secret not in pod.pull_secrets
        )

    def on(self, node: str) -> NodeModule:
        return self._configs[node].get(self._key, _NOTHING) if node in self._configs else _NOTHING

    def knows(self, node: str) -> bool:
        return node in self._configs

    def entries(self) -> Iterator[Entry]:
        """All that KMM wants, or has loaded, on any node."""
        return (entry for found in map(self.on, self._configs) for entry in (found.wanted, found.loaded) if entry)

    def running(self, version: str) -> Iterator[Entry]:
        """The entry of each node on that version: what it has loaded, or else what it is to load."""
        entries = (found.loaded or found.wanted for found in map(self.on, self._configs))
        return (entry for entry in entries if entry and entry.version == version)

    def pods_by_node(self, role: str) -> dict[str, list[Pod]]:
        return self.context.snapshot.pods_by_node(role, self.context.names.module)

    def pods(self, role: str) -> list[Pod]:
        return self.context.snapshot.pods_of(role, self.context.names.module)
