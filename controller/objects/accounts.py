"""ServiceAccounts for a policy's pods, and on OpenShift the SCC that each needs."""

from api import Json, kinds
from controller.objects.context import PlanContext, memoized
from controller.objects.manifests import binding, rule


@memoized
def account_objects(
    context: PlanContext,
    component: str,
    account: str,
    *,
    privileged: bool = False,
    host_network: bool = False,
    host_pid: bool = False,
    host_ipc: bool = False,
    capabilities: tuple[str, ...] = (),
    unconfined: bool = False,
) -> list[Json]:
    """None of this is owned, since a pod may have to start again while the policy is being deleted."""
    service_account = context.make(kinds.SERVICE_ACCOUNT, account, owned=False)
    if not context.snapshot.served.get(kinds.SCC):
        return [service_account]
    scc, anyone = context.names.child(f"{component}-scc"), {"type": "RunAsAny"}
    constraints: Json = {
        "allowPrivilegedContainer": privileged,
        "allowPrivilegeEscalation": privileged,
        "allowHostDirVolumePlugin": True,
        "allowHostNetwork": host_network,
        "allowHostPorts": host_network,
        "allowHostIPC": host_ipc,
        "allowHostPID": host_pid,
        "allowedCapabilities": list(capabilities),
        "defaultAddCapabilities": [],
        "requiredDropCapabilities": [],
        "priority": 0,
        "readOnlyRootFilesystem": False,
        "runAsUser": anyone,
        "seLinuxContext": anyone,
        "fsGroup": anyone,
        "supplementalGroups": anyone,
        "seccompProfiles": ["runtime/default", *(["unconfined"] if unconfined else [])],
        "volumes": ["configMap", "downwardAPI", "emptyDir", "hostPath", "projected", "secret"],
    }
    use = rule(kinds.SCC.group, kinds.SCC.plural, "use", resourceNames=[scc])
    bound = binding(kinds.CLUSTER_ROLE, f"{scc}-role", account, context.names.namespace)
    return [
        service_account,
        context.make(kinds.SCC, scc, owned=False, **constraints),
        context.make(kinds.CLUSTER_ROLE, f"{scc}-role", owned=False, rules=[use]),
        context.make(kinds.CLUSTER_ROLE_BINDING, f"{scc}-binding", owned=False, **bound),
    ]


def _loads_on_the_host_network(context: PlanContext) -> bool:
    """Also after the spec has ceased to ask for it, for as long as a node has such a driver."""
    driver = context.policy.spec.kernel_module
    daemon_sets = context.snapshot.objects.get(kinds.DAEMON_SET, {}).values()
    pods = (each.get("spec", {}).get("template", {}).get("spec", {}) for each in daemon_sets)
    ours = (pod for pod in pods if pod.get("serviceAccountName") == context.own_loader_account)
    return bool(driver and driver.host_network) or any(pod.get("hostNetwork") for pod in ours)


def loader_account_objects(context: PlanContext, *, has_hooks: bool = False) -> list[Json]:
    """A loader's pod that is not privileged needs SYS_MODULE. One that reboots must reach the host's init.

    `has_hooks` is for a node that may still have a driver with hooks, which the spec no longer has.
    """
    account, reboots = context.own_loader_account, context.policy.spec.upgrade.strategy == "Reboot"
    driver = context.policy.spec.kernel_module
    has_hooks = has_hooks or bool(driver and (driver.post_load or driver.pre_unload))
    return account_objects(
        context,
        "module-loader",
        account,
        privileged=True,
        host_network=has_hooks or _loads_on_the_host_network(context),
        host_pid=has_hooks or reboots,
        host_ipc=has_hooks,
        capabilities=("SYS_MODULE",),
    )


def grants_an_scc(obj: Json) -> bool:
    return bool(obj["metadata"]["name"].endswith(("-scc-role", "-scc-binding")))
