"""ServiceAccounts for a policy's pods, and on OpenShift the SCC that each needs."""

from api import kinds
from controller.objects.manifests import Builder, binding, rule


def add_account(
    builder: Builder,
    component: str,
    account: str,
    *,
    privileged: bool = False,
    capabilities: tuple[str, ...] = (),
    frozen: bool = False,
) -> None:
    """None of this is owned, since a pod may have to start again while the policy is being deleted."""
    builder.add(builder.make(kinds.SERVICE_ACCOUNT, account, owned=False), frozen=frozen)
    if not builder.snapshot.served.get(kinds.SCC):
        return
    scc, anyone = builder.names.child(f"{component}-scc"), {"type": "RunAsAny"}
    constraints = {
        "allowPrivilegedContainer": privileged,
        "allowPrivilegeEscalation": privileged,
        "allowHostDirVolumePlugin": True,
        # KMM runs the DRA plugin on the host's network.
        "allowHostNetwork": privileged and component == "gpu-dra",
        "allowHostPorts": privileged and component == "gpu-dra",
        "allowHostIPC": False,
        "allowHostPID": False,
        "allowedCapabilities": list(capabilities),
        "defaultAddCapabilities": [],
        "requiredDropCapabilities": [],
        "priority": 0,
        "readOnlyRootFilesystem": False,
        "runAsUser": anyone,
        "seLinuxContext": anyone,
        "fsGroup": anyone,
        "supplementalGroups": anyone,
        "seccompProfiles": ["runtime/default"],
        "volumes": ["configMap", "downwardAPI", "emptyDir", "hostPath", "projected", "secret"],
    }
    use = rule(kinds.SCC.group, kinds.SCC.plural, "use", resourceNames=[scc])
    bound = binding(kinds.CLUSTER_ROLE, f"{scc}-role", account, builder.names.namespace)
    for kind, name, fields in (
        (kinds.SCC, scc, constraints),
        (kinds.CLUSTER_ROLE, f"{scc}-role", {"rules": [use]}),
        (kinds.CLUSTER_ROLE_BINDING, f"{scc}-binding", bound),
    ):
        builder.add(builder.make(kind, name, owned=False, **fields), frozen=frozen)


def add_loader_account(builder: Builder) -> None:
    """KMM's worker adds SYS_MODULE where it is not privileged."""
    add_account(builder, "module-loader", builder.own_loader_account, privileged=True, capabilities=("SYS_MODULE",))
