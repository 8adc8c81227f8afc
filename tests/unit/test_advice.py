"""Each reason is brought about, its advice is followed and nothing more, and the policy must become Ready."""

from collections.abc import Callable
from itertools import product
from typing import NamedTuple

import pytest

from api import kinds, labels
from api.reasons import CURES
from controller.objects.manifests import manifest
from controller.operands.intel.settings import CONFIG_KEY
from controller.snapshot.node import Taint
from controller.stored.phases import Unknown
from tests.simulation import events, kernel
from tests.simulation.cases import NAMES, SETTLING_SECONDS, fleet, image, phases, run, run_until, spec
from tests.simulation.host import AWAITED, GPU_ID, KERNELS, Build, Job
from tests.simulation.operator import NAMESPACE
from tests.simulation.troubles import Troubles

# When the cause arises: before a first install, before a rollout, or on a settled fleet, one node of which reboots.
INSTALL, ROLLOUT, REBOOT, SETTLED = "install", "rollout", "reboot", "settled"
LOADS = (INSTALL, ROLLOUT, REBOOT)
CHANGES = (INSTALL, ROLLOUT)
DAEMON_SET, KMM = ("DaemonSet",), ("KMM",)
BUILT = [{"regexp": ".", "containerImage": image("2"), "build": {"dockerfileConfigMap": {"name": "source"}}}]
PASSTHROUGH = {"passthrough": [{"physicalFunction": "8086:4940", "resourceName": "intel.com/qat"}]}
QUEUES = {"equalResources": [{"name": "gpus", "localQueues": []}]}
PAST_EVERY_TIMEOUT = 900


class Admin:
    """The policy is to have the driver with the tag 2."""

    def __init__(self, loader, monkeypatch):
        self.world, self.hosts = fleet(3, KERNELS[:1])
        self.troubles, self.first = Troubles(self.world, monkeypatch, "2"), self.hosts[0]
        self.spec = spec("2", loader)

    def edit(self, driver=None, **fields):
        self.spec = self.spec | fields | {"kernelModule": self.spec["kernelModule"] | (driver or {})}
        self.spec = {key: value for key, value in self.spec.items() if value is not None}

    def reasons(self):
        status, notes = self.world.operator.status(), self.world.operator.plans["p"].effects.notes
        problems = [
            each for part in ("kernelModule", "virtualization") for each in status.get(part, {}).get("problems", ())
        ]
        return {each["reason"] for each in (*status["conditions"], *problems)} | {note.reason for note in notes}


def trouble(**faults):
    return lambda admin: vars(admin.troubles).update(faults)


def edit(driver=None, **fields):
    return lambda admin: admin.edit(driver, **fields)


def both(*acts):
    return lambda admin: [act(admin) for act in acts]


def mend(admin):
    admin.troubles.mend()


def nothing(admin):
    pass


def reboot(admin):
    kernel.reboot(admin.world, admin.first)


def reboot_the_unready(admin):
    for host in admin.hosts:
        if host.image() and NAMES.ready not in host.node.labels:
            kernel.reboot(admin.world, host)


def annotate(key, value="true", policy="p"):
    return lambda admin: admin.world.annotate(policy, key, value)


def delete_pods(role):
    def delete(admin):
        for host in admin.hosts:
            for process in host.processes.values():
                if process.pod.role == role:
                    admin.world.edit_pod(host, process, terminating=True)

    return delete


def once(phase, act):
    """Applies the spec, and acts when the first node is in that phase."""

    def wait_and_act(admin):
        admin.world.set_spec(admin.spec)
        run_until(admin.world, lambda: admin.first.node.state(NAMES).phase.name == phase)
        act(admin)

    return wait_and_act


def replace_the_module(build):
    def replace(admin):
        admin.world.oracle.disowned(admin.first)
        admin.world.oracle.troubled(admin.first)
        admin.first.modules["xe"] = build
        for process in admin.first.processes.values():
            if process.pod.role in ("loader", "proof"):
                admin.world.edit_pod(admin.first, process, ready=False, unready_since=admin.world.now - 60)

    return replace


def beneath(**fields):
    return lambda admin: admin.world.set_spec(spec("1", plugin=None, moduleName="ice") | fields, "nic")


def hang(admin):
    kernel.hang(admin.world, admin.first)


def delete_the_node(admin):
    admin.world.delete_host(admin.hosts.pop(0))


def set_first(**fields):
    def change(admin):
        vars(admin.first).update(fields, stirred=True)
        admin.world.changed = True

    return change


def run_kmm(running):
    def change(admin):
        admin.world.kmm.running = admin.world.kmm.stirred = running
        for host in admin.hosts:
            host.stirred = True

    return change


def serve(apis, served):
    def change(admin):
        admin.world.served |= dict.fromkeys(apis, served)
        admin.world.changed = True

    return change


def label_versions(version):
    return lambda admin: [admin.world.relabel(host, {NAMES.kmm_version: version}) for host in admin.hosts]


def plugin(tag):
    return edit(dp={"plugin": f"r/plugin:{tag}"})


def hook(field, tag):
    return edit({field: {"image": f"r/hook:{tag}"}})


def libraries(tag):
    container = {"name": "c", "image": f"r/libraries:{tag}", "readinessProbe": {"exec": {"command": ["true"]}}}
    return edit(operands=[{"name": "libraries", "role": "Driver", "template": {"spec": {"containers": [container]}}}])


def clear(admin):
    """The cause is gone, but no container runs again."""
    admin.troubles.clear()


def reboot_all(admin):
    for host in admin.hosts:
        kernel.reboot(admin.world, host)


def edit_passthrough(**fields):
    return edit(virtualization={"passthrough": [PASSTHROUGH["passthrough"][0] | fields]})


def rival(selector):
    return lambda admin: admin.world.set_spec(spec("1") | {"nodeSelector": selector}, "rival")


def store_an_unknown_phase(admin):
    state = admin.first.node.state(NAMES)._replace(phase=Unknown("Hovering"))
    admin.world.edit_node(admin.first, states={NAMES.state: state})


def remove_the_state(admin):
    admin.world.edit_node(admin.first, states={})


def delete_the_module(admin):
    for host in admin.hosts:
        admin.world.oracle.disowned(host)
        admin.world.oracle.labelled_by_admin(host)
    admin.world.delete(admin.world.objects[kinds.MODULE][NAMES.module])


def lose_the_first_once_it_has_changed(admin):
    admin.world.set_spec(admin.spec)
    run_until(admin.world, lambda: phases(admin.hosts)[1] == "Soaking")
    hang(admin)


def lose_the_first_two(admin):
    admin.world.set_spec(admin.spec)
    run_until(admin.world, lambda: phases(admin.hosts)[1] == "Soaking")
    for host in admin.hosts[:2]:
        kernel.reboot(admin.world, host)


def let_an_autoscaler_remove_each(admin):
    admin.hosts += (admin.world.add_host(KERNELS[0]) for _ in range(2))
    run(admin.world, SETTLING_SECONDS)
    for host in admin.hosts:
        host.jobs["gpu"] = Job()
    admin.world.on_emptied = events.remove_even_if_pinned


def stop_the_autoscaler(admin):
    admin.world.on_emptied = lambda world, host: None


def lose_three_joiners(admin):
    for _ in range(3):
        host = admin.world.add_host(KERNELS[0])
        run(admin.world, 30)
        kernel.reboot(admin.world, host)


def unselect_two(pool):
    return lambda admin: [admin.world.relabel(host, {"pool": pool}) for host in admin.hosts[:2]]


def start_a_bare_job(admin):
    admin.first.jobs["gpu"] = Job(bare=True)


def reboot_while_loading(admin):
    for _ in range(3):
        admin.world.run(20)
        reboot(admin)


def join_with_a_load_that_crashes_it(admin):
    admin.troubles.load = kernel.NEVER
    admin.first = admin.world.add_host(KERNELS[0])
    reboot_while_loading(admin)


def write_an_override(admin):
    admin.world.apply(manifest(kinds.CONFIG_MAP, "mine", NAMESPACE, data={CONFIG_KEY: "receivers: {}"}))
    admin.world.edit_metadata(admin.world.objects[kinds.CONFIG_MAP]["mine"], labels={})


def terms(**upgrade_policy):
    return edit({"upgradePolicy": upgrade_policy})


def hold(value):
    return lambda admin: admin.world.relabel(admin.first, {NAMES.hold: value})


def reboot_one_by_one(admin):
    for host in admin.hosts:
        kernel.reboot(admin.world, host)
        run(admin.world)


def reload_all(admin):
    for host in admin.hosts:
        admin.world.relabel(host, {NAMES.reload: "true"})


def start_a_long_job(admin):
    admin.first.jobs["gpu"] = Job(awaited=True)


def ignore_the_reboot(admin):
    admin.first.boots_at, admin.first.stalled = None, True
    admin.world.oracle.troubled(admin.first)


class Walk(NamedTuple):
    reason: str
    cause: Callable
    # Some words of the advice, and what they ask for. A retry follows only as far as the advice asks for one.
    says: str
    cure: Callable
    when: tuple = LOADS
    loaders: tuple = (*DAEMON_SET, *KMM)


NEW_TAG = "new tag", edit({"image": image("3")})
RETRY = "kmod-operator retry", nothing
REVERT = "Revert", edit({"image": image("1")})
TO_BUILD = edit({"kernelMappings": BUILT})
REFUSED, NOT_PUSHED = trouble(pods_are_refused=True), trouble(secret="none")
ELSEWHERE, HERE = edit(nodeSelector={"pool": "b"}), edit(nodeSelector={"pool": "a"})
NEW_YEAR, WAIT = {"schedule": "0 0 1 1 *", "duration": "1h"}, {"podSelector": {"matchLabels": AWAITED}}
WITH_A_JOB = both(start_a_long_job, terms(waitFor=WAIT))
FIRST_ONLY, NEXT_ONLY = ((INSTALL,), DAEMON_SET), ((ROLLOUT,), DAEMON_SET)


def in_the_check(reason, says, cure):
    return Walk(reason, trouble(check=reason), says, cure, (ROLLOUT,))


def in_the_load(reason, says, cure, when=(ROLLOUT,)):
    """KMM's worker does not tell these apart."""
    return Walk(reason, trouble(load=reason), says, cure, when, DAEMON_SET)


def with_kvm(reason, says, cure):
    return Walk(reason, both(edit(virtualization={"kvm": True}), trouble(kvm=reason)), says, cure, *FIRST_ONLY)


def with_passthrough(reason, says, cure):
    return Walk(reason, both(edit(virtualization=PASSTHROUGH), trouble(passthrough=reason)), says, cure, *FIRST_ONLY)


def lacking(reason, apis, field, **others):
    asks = edit(**{field: True}, **others)
    yield Walk(reason, both(serve(apis, False), asks), "Install", serve(apis, True), *FIRST_ONLY)
    yield Walk(reason, both(serve(apis, False), asks), f"unset {field}", edit(**{field: None}), *FIRST_ONLY)


# fmt: off
WALKS = [
    Walk("NoKernelMapping", edit({"kernelMappings": [{"literal": "1.2.3"}]}), "Add a mapping",
         edit({"kernelMappings": [{"regexp": "."}]}), CHANGES),
    Walk("TaintNotTolerated", lambda admin: admin.world.edit_node(admin.first, taints=(Taint("a", "", "NoSchedule"),)),
         "spec.tolerations", edit(tolerations=[{"key": "a", "operator": "Exists"}]), (INSTALL,)),
    Walk("Conflict", both(rival({"pool": "a"}), lambda admin: run(admin.world, policy="rival")), "Narrow",
         both(rival({"pool": "b"}), annotate(labels.ALLOW_LEAVE, policy="rival")), (INSTALL,)),
    Walk("NodeDown", hang, "Bring the node back", reboot, (*CHANGES, SETTLED)),
    Walk("NodeDown", hang, "delete the Node", delete_the_node, (ROLLOUT,)),
    Walk("AwaitingVersionLabel", edit({"version": "a"}), "set the label", label_versions("a"), (INSTALL,)),
    Walk("SelectorMatchesNothing", ELSEWHERE, "Correct", HERE, (SETTLED,)),
    Walk("NoNodesSelected", ELSEWHERE, "spec.nodeSelector", HERE, (INSTALL,)),

    Walk("ImagePullFailed", NOT_PUSHED, "Push", mend),
    Walk("ImagePullFailed", trouble(secret="new"), "spec.pullSecret", edit(pullSecret={"name": "new"})),
    Walk("BuildPending", TO_BUILD, "by itself", nothing, CHANGES, KMM),
    Walk("BuildFailed", both(TO_BUILD, trouble(build_fails=True)), "Fix the cause", mend, CHANGES, KMM),
    Walk("PodCannotStart", REFUSED, "label the operator's namespace", mend, CHANGES),
    Walk("PodCannotStart", both(TO_BUILD, REFUSED), "Pod Security", mend, CHANGES, KMM),
    Walk("PodCannotStart", both(REFUSED, delete_pods("loader")), "label", mend, (REBOOT,)),
    Walk("PodCannotStart", both(REFUSED, delete_pods("proof")), "label", mend, (SETTLED,), KMM),
    Walk("PodCannotStart", once("Probing", REFUSED), "For Pod Security", mend, (ROLLOUT,), KMM),
    Walk("PodCannotStart", once("Stopping", REFUSED), "Fix what", mend, (ROLLOUT,)),
    in_the_load("UnreadableReport", "runs again", mend, LOADS),
    in_the_load("AgentError", "Fix what the message names", mend, LOADS),
    *(in_the_check(reason, *NEW_TAG) for reason in ("ImageUnusable", "WrongKernel", "NoModulesForKernel")),
    *(in_the_check(reason, *NEW_TAG) for reason in ("ModuleNotInImage", "MissingDependency")),
    in_the_check("MissingDependency", "install the host's", mend),
    in_the_check("BuiltIn", "Boot a kernel", both(clear, reboot_all)),
    in_the_check("ModuleNotOnHost", "install the host's package", mend),
    in_the_check("AlreadyLoaded", "inTreeModulesToRemove", both(clear, edit({"inTreeModulesToRemove": ["helper"]}))),
    in_the_check("BlacklistFailed", "writable", mend),
    Walk("BeyondKMM", edit({"loader": "Auto", "hostNetwork": True}), "remove the setting", edit({"hostNetwork": None}),
         CHANGES, KMM),
    *(in_the_load(reason, *NEW_TAG) for reason in ("UnknownSymbol", "MissingFirmware", "KeyRejected")),
    in_the_load("ChainMemberFailed", "Fix the module", NEW_TAG[1]),
    in_the_load("KeyRejected", "enrol", both(clear, reboot_all), LOADS),
    in_the_load("BadParameter", "parameters", both(clear, edit({"parameters": ["a=1"]})), LOADS),
    Walk("ModuleInUse", set_first(busy=True), "stop what uses", set_first(busy=False), (ROLLOUT,)),
    Walk("DevicesNotBound", trouble(load="DevicesNotBound"), "requireDevices", edit({"requireDevices": False})),
    Walk("DevicesNotBound", trouble(load="DevicesNotBound"), *NEW_TAG),
    Walk("DevicesNotBound", trouble(load="DevicesNotBound"), "reboot the node", both(mend, reboot_the_unready)),
    Walk("KernelOops", trouble(load="KernelOops"), "new tag, and reboot", both(NEW_TAG[1], reboot_the_unready)),
    Walk("UnknownBuild", trouble(load="UnknownBuild"), "reboot", both(clear, reboot_the_unready), LOADS, KMM),
    Walk("ModulesDisabled", trouble(check="ModulesDisabled"), "unset it and reboot", both(clear, reboot_all), CHANGES),
    Walk("LoadFailed", trouble(load="LoadFailed"), *NEW_TAG),
    Walk("LoadFailed", trouble(load="LoadFailed"), "Fix the host", mend),
    Walk("LoadTimeout", trouble(load=kernel.NEVER), "raise upgradePolicy.loadTimeout",
         both(mend, edit({"upgradePolicy": {"loadTimeout": "1h"}}))),
    Walk("WrongModule", replace_the_module(Build("xe")), "by itself", nothing, (SETTLED,)),
    Walk("WrongModule", once("Soaking", replace_the_module(Build("xe"))), "by itself", nothing, CHANGES),
    Walk("RebootLoop", join_with_a_load_that_crashes_it, RETRY[0], clear, (SETTLED,)),
    Walk("Quarantined", once("Soaking", reboot), *RETRY, (INSTALL,)),
    Walk("Quarantined", once("Soaking", reboot), *NEW_TAG, (INSTALL,)),

    Walk("ImageCheckFailed", trouble(check="WrongKernel"), *NEW_TAG, CHANGES),
    Walk("ImageCheckFailed", NOT_PUSHED, "Fix what the message names", mend, (ROLLOUT,)),
    Walk("CheckTimeout", set_first(stalled=True), "fix what holds it up", set_first(stalled=False), (ROLLOUT,)),
    Walk("NodeLost", once("Soaking", hang), "reboot the node", reboot, CHANGES),
    Walk("NodeLost", once("Soaking", hang), "delete it", delete_the_node, CHANGES),
    Walk("NodeRebooted", once("Soaking", reboot), *RETRY, (ROLLOUT,)),
    Walk("NodeRebooted", once("Soaking", reboot), *REVERT, (ROLLOUT,)),
    Walk("NodeVanished", once("Soaking", delete_the_node), *RETRY, (ROLLOUT,)),
    Walk("RolloutStopped", both(edit({"upgradePolicy": {"autoRollback": False}}), once("Soaking", reboot)), *RETRY,
         (ROLLOUT,)),
    Walk("OperandFailed", plugin("crashes"), "Fix the operand's image", plugin("2"), (*CHANGES, SETTLED)),
    Walk("PostLoadFailed", hook("postLoad", "crashes"), "Fix kernelModule.postLoad", hook("postLoad", "1"), CHANGES),
    Walk("PreUnloadFailed", hook("preUnload", "crashes"), "fix kernelModule.preUnload", hook("preUnload", "1"),
         (ROLLOUT,)),
    Walk("DriverOperandFailed", libraries("crashes"), "Fix the Driver operand's image", libraries("1"), CHANGES),
    Walk("DevicesMissing", edit(dp={"denyIDs": [GPU_ID]}), "denyIDs", edit(dp=None), (ROLLOUT, SETTLED)),
    Walk("BudgetSpent", lose_the_first_once_it_has_changed, "Bring the nodes back", reboot, (ROLLOUT,)),
    Walk("RolloutHalted", lose_the_first_two, *RETRY, (ROLLOUT,)),
    Walk("RolloutHalted", lose_the_first_two, "undo", REVERT[1], (ROLLOUT,)),
    Walk("NodesKeepGoing", let_an_autoscaler_remove_each, "Find what removes", stop_the_autoscaler, (ROLLOUT,)),
    Walk("JoinersLost", lose_three_joiners, *RETRY, (SETTLED,)),
    Walk("NoCanary", terms(canary={"nodeSelector": {"zone": "c"}}), "remove that selector", terms(), CHANGES),
    Walk("LeavingHeld", both(HERE, unselect_two("b")), "labels", unselect_two("a"), (SETTLED,)),
    Walk("LeavingHeld", both(HERE, unselect_two("b")), "allow-leave", annotate(labels.ALLOW_LEAVE), (SETTLED,)),
    Walk("DevicesMissing", set_first(lacks_gpus=True), "reload NODE", reload_all, (SETTLED,)),
    Walk("AwaitingConsumer", start_a_bare_job, "end by itself", set_first(jobs={}), CHANGES),
    Walk("ConsumerProtected", start_a_bare_job, "evictUnmanaged", terms(evictUnmanaged=True), CHANGES),
    Walk("DrainBlocked", lambda admin: admin.first.jobs.update(gpu=Job(protected=True)), "Let the pod finish",
         set_first(jobs={}), CHANGES),
    Walk("OperandStuck", once("Stopping", set_first(stalled=True)), "let it end", set_first(stalled=False), (ROLLOUT,)),
    Walk("UnloadFailed", once("Probing", trouble(unload="ModuleInUse")), "Stop it", mend, (ROLLOUT,), KMM),
    Walk("UnloadFailed", once("Probing", trouble(unload="ModuleInUse")), "reboot", both(clear, reboot), (ROLLOUT,),
         KMM),
    Walk("UnloadStuck", once("Probing", run_kmm(False)), "KMM is running", run_kmm(True), (ROLLOUT,), KMM),
    Walk("VersionUnchanged",
         both(edit({"version": "a"}), label_versions("a"), once("Serving", edit({"parameters": ["a=1"]}))),
         "add an upgradePolicy", edit({"upgradePolicy": {"soak": "1m"}}), (INSTALL,)),
    Walk("UnknownPhase", store_an_unknown_phase, "remove its state annotation", remove_the_state, (SETTLED,)),

    Walk("InvalidPolicy", edit({"kernelMappings": [{"regexp": "("}]}), "Fix the field", edit({"kernelMappings": []}),
         (*CHANGES, SETTLED)),
    Walk("KMMNotInstalled", serve(kinds.KMM, False), "Install KMM", serve(kinds.KMM, True), (INSTALL,), KMM),
    Walk("KMMNotInstalled", serve(kinds.KMM, False), "Auto", edit({"loader": "Auto"}), (INSTALL,), KMM),
    Walk("KMMNotWorking", run_kmm(False), "KMM's controller", run_kmm(True), (INSTALL,), KMM),
    Walk("KMMUnavailable", serve(kinds.KMM, None), "RBAC", serve(kinds.KMM, True), (*LOADS, SETTLED), KMM),
    Walk("ModuleRemoved", delete_the_module, "Nothing", nothing, (SETTLED,), KMM),
    Walk("APIUnavailable", both(serve([kinds.NFD_RULE], None), edit(useNFDLabeling=True)), "RBAC",
         serve([kinds.NFD_RULE], True), *FIRST_ONLY),
    Walk("WriteRefused", REFUSED, "error message", mend, *NEXT_ONLY),
    Walk("OperandFallback", both(serve(kinds.KMM, False), edit({"loader": "Auto"}, operandsManagedBy="KMM")),
         "Install", serve(kinds.KMM, True), *FIRST_ONLY),
    Walk("DRANotAvailable", both(serve([kinds.DEVICE_CLASS], False), edit(resourceRegistration="dra")), ": dp",
         edit(resourceRegistration="dp"), *FIRST_ONLY),
    *lacking("NFDNotInstalled", [kinds.NFD_RULE], "useNFDLabeling"),
    *lacking("PrometheusNotInstalled", [kinds.SERVICE_MONITOR], "prometheusIntegration", resourceMonitoring=True),
    *lacking("KueueNotInstalled", [kinds.FLAVOR], "enableKueue", kueue=QUEUES),
    Walk("BadConfigMapOverride", edit(resourceMonitoring=True, xpu={"configMapOverride": "mine"}), "Create",
         write_an_override, *FIRST_ONLY),
    Walk("UnclearAnnotation", annotate(labels.KEEP_DRIVERS, "perhaps"), "true or false",
         annotate(labels.KEEP_DRIVERS, "false"), (SETTLED,), DAEMON_SET),
    Walk("NoEffect", edit(prometheusIntegration=True), "Remove the field", edit(prometheusIntegration=None),
         *FIRST_ONLY),

    Walk("DependencyMissing", edit(dependsOn=["nic"]), "Apply that policy", beneath(), CHANGES, DAEMON_SET),
    Walk("DependencyMissing", edit(dependsOn=["nic"]), "take it out", edit(dependsOn=None), CHANGES, DAEMON_SET),
    Walk("DependencyCycle", edit(dependsOn=["p"]), "Take one", edit(dependsOn=None), CHANGES, DAEMON_SET),
    Walk("AwaitingDependency", both(edit(dependsOn=["nic"]), beneath(nodeSelector={"zone": "a"})), "fix that one",
         beneath(), *FIRST_ONLY),

    with_kvm("NoCPUSupport", "restart the node", both(clear, reboot_all)),
    with_kvm("DisabledInFirmware", "in the firmware", both(clear, reboot_all)),
    with_kvm("KVMModuleMissing", "delete the node's kvm pod", both(clear, delete_pods("kvm"))),
    with_kvm("KVMUnavailable", "delete the node's kvm pod", both(clear, delete_pods("kvm"))),
    with_passthrough("NoDevice", "physicalFunction", both(clear, edit_passthrough(physicalFunction="8086:4942"))),
    with_passthrough("NoIOMMU", "boot with", both(clear, reboot_all)),
    with_passthrough("Denylisted", "allowDenylisted", both(clear, edit_passthrough(allowDenylisted=True))),
    with_passthrough("TooFewFunctions", "virtualFunctions", both(clear, edit_passthrough(virtualFunctions=2))),
    with_passthrough("VFIOUnavailable", "delete the node's passthrough pod", both(clear, delete_pods("passthrough"))),
    with_passthrough("DeviceRefused", "delete the node's passthrough pod", both(clear, delete_pods("passthrough"))),
    with_passthrough("NoDeviceDriver", "Install the device's driver", mend),
    with_passthrough("DeviceBusy", "Stop the VM", mend),
    Walk("DriverNotLoaded", both(edit(virtualization=PASSTHROUGH), NOT_PUSHED), "Fix the policy's driver", mend,
         (INSTALL,)),
    Walk("KubeVirtNotInstalled", edit(virtualization=PASSTHROUGH | {"permitInKubeVirt": True}), "unset",
         edit(virtualization=PASSTHROUGH), *FIRST_ONLY),
    Walk("Held", hold("true"), "Remove the node's hold label", hold(None), CHANGES),
    Walk("Paused", terms(paused=True), "paused to false", terms(paused=False), CHANGES),
    Walk("AwaitingWindow", terms(windows=[NEW_YEAR]), "edit upgradePolicy.windows", terms(), (ROLLOUT,)),
    Walk("BadWindow", terms(windows=[NEW_YEAR | {"timeZone": "Mars/Olympus"}]), "Fix that entry",
         terms(windows=[{"schedule": "*/30 * * * *", "duration": "1h"}]), (ROLLOUT,)),
    Walk("AwaitingReboot", terms(strategy="OnNextBoot"), "Reboot the nodes", reboot_one_by_one, (ROLLOUT,)),
    Walk("AwaitingReboot", terms(strategy="OnNextBoot"), "kmod-operator reload", reload_all, (ROLLOUT,)),
    Walk("AwaitingCanaries", terms(canary={"nodeSelector": {"zone": "b"}}), "Nothing", nothing, (ROLLOUT,)),
    Walk("AwaitingJobs", WITH_A_JOB, "end the pod", set_first(jobs={}), (ROLLOUT,)),
    Walk("AwaitingJobs", WITH_A_JOB, "waitFor.timeout", terms(waitFor=WAIT | {"timeout": "1m"}), (ROLLOUT,)),
    Walk("VerifyFailed", terms(verify={"image": "r/test:crashes"}), "or upgradePolicy.verify",
         terms(verify={"image": "r/test:1"}), (ROLLOUT,)),
    Walk("CutOff", trouble(load="CutOff"), "under a new tag", edit({"image": image("3")}), LOADS, DAEMON_SET),
    Walk("Barred", trouble(load="Barred"), "under a new tag", edit({"image": image("3")}), LOADS, DAEMON_SET),
    Walk("RebootStuck", both(terms(strategy="Reboot"), once("Rebooting", ignore_the_reboot)), "Reboot the node by hand",
         both(set_first(stalled=False), reboot), (ROLLOUT,)),
]
# fmt: on

NOT_WALKED = {
    "OutOfTurn": "it asks for nothing, and shows only in a pod that is being replaced",
    "APIServerAway": "it asks for nothing; see tests/unit/test_at_boot.py",
    "LabelNotPaused": "the policy is Ready; see tests/budget/test_pause_labels.py",
    "KernelMismatch": "it asks for nothing, and passes as the node gets its new kernel's pod",
    "NodesAbandoned": "the policy is gone by then",
    "NamespaceTerminating": "the policy is being deleted; tests/integration/test_field_reports.py follows the advice",
    "AwaitingHandover": "it only points at another policy's reason",
    "AwaitingBudget": "it only points at another policy's reason",
    "AwaitingPolicy": "it only points at another policy's reason",
    "DependentsRemain": "it is the lower policy's, and this admin has the upper; see tests/unit/test_dependencies.py",
    "FewerDevices": "the policy stays Ready; see tests/unit/test_evidence.py",
    "NodeSilent": "this world's Kubernetes notices every silent node; see tests/unit/test_evidence.py",
    "LeaseUnreadable": "this world has no RBAC; see tests/unit/test_evidence.py",
    "AwaitingZone": "it asks for nothing, and only `nodes` shows it",
    "BadRevision": "it asks for nothing",
    "DriftRepaired": "it is an Event, about what has been mended already",
    "NewerRelease": "only a newer operator mends it; see tests/integration/test_newer_release.py",
    "InternalError": "only a new release mends it",
    "ConsumerReturns": "this world has no one else's DaemonSets; tests/budget/test_drains.py follows the advice",
    "RecreateRequired": "this world has no earlier operator's Module; see tests/integration/test_takeover.py",
    **dict.fromkeys(
        ("RegistryDenied", "RegistryUntrusted", "RegistryUnreachable", "HeadersMissing", "CompileFailed"),
        "this world has no registry and no compiler; see tests/budget/test_builds.py and tests/build",
    ),
    **dict.fromkeys(
        ("BuildInputMissing", "BadSigningKey", "NothingToSign", "ImageOutdated", "ImageShared"),
        "this world's Jobs run no container; see tests/unit/test_builder.py",
    ),
    **dict.fromkeys(
        ("NoPushSecret", "NoUserNamespaces", "Starved", "IgnoredByKMM"),
        "this world's Jobs run no container; see tests/budget/test_build_secrets.py and tests/unit/test_builder.py",
    ),
    "KernelNotInstalled": "it does not affect Ready; see tests/build",
    "Checking": "it asks for nothing, and does not affect Ready",
    "ModuleNameTaken": "this world has no one else's Modules; see tests/budget/test_foreign_modules.py",
    "ForeignModuleUnloads": "this world has no one else's Modules",
    "DependentFailed": "it is the lower policy's, and this admin has the upper; see tests/unit/test_dependencies.py",
    "TemplateRefused": "this world's API server refuses no template; see tests/budget/test_own_operands.py",
    "ConfigMapMissing": "tests/budget/test_whole_drivers.py follows the advice",
    "PreUnloadOverruled": "it is an Event; see tests/budget/test_whole_drivers.py",
    "HostServiceFailed": "this world's hosts have no systemd",
    "NoReadinessProbe": "it is a warning, and the policy is Ready; see tests/budget/test_whole_drivers.py",
    "OperandMatchesNothing": "see tests/budget/test_own_operands.py",
    "UndrainedConsumers": "it is a warning, and the policy is Ready; see tests/budget/test_own_operands.py",
    "DefaultModuleName": "it is a warning, and the policy is Ready; see tests/budget/test_own_operands.py",
    **dict.fromkeys(
        ("FirmwareNotFound", "NotKeptYet", "NotLoadedAtBoot"),
        "the policy is Ready; see tests/unit/test_at_boot.py and tests/integration/test_hosts.py",
    ),
    **dict.fromkeys(
        ("CannotLoadAtBoot", "HostOptionsDropped"),
        "this world's hosts have no systemd or modprobe.d; see tests/integration/test_hosts.py",
    ),
    "NotAdvertised": "this world has no KubeVirt; see tests/integration/test_virtualization.py",
    "KubeVirtConflict": "this world has no KubeVirt",
}


def test_every_reason_is_walked_or_says_why_not():
    assert sorted([*{walk.reason for walk in WALKS}, *NOT_WALKED]) == sorted(CURES)


def cases():
    for walk in WALKS:
        for when, loader in product(walk.when, walk.loaders):
            yield pytest.param(walk, when, loader, id=f"{walk.reason}-{walk.says}-{when}-{loader}")


@pytest.mark.parametrize(("walk", "when", "loader"), list(cases()))
def test_following_the_advice_is_enough(walk, when, loader, monkeypatch):
    admin, advice = Admin(loader, monkeypatch), CURES[walk.reason]
    world, seen = admin.world, set()
    assert walk.says in advice
    if when != INSTALL:
        world.set_spec(spec("1", loader) if when == ROLLOUT else admin.spec)
        assert run(world, SETTLING_SECONDS)["Ready"] == "Ready"
    walk.cause(admin)
    if when == REBOOT:
        reboot(admin)
    world.set_spec(admin.spec)
    world.run(PAST_EVERY_TIMEOUT, until=lambda: walk.reason in seen or seen.update(admin.reasons()))
    assert walk.reason in seen, world.operator.status()
    # The admin comes late.
    world.run(PAST_EVERY_TIMEOUT)

    walk.cure(admin)
    if admin.spec != world.manifests["p"]["spec"]:
        world.set_spec(admin.spec)
    is_stalled = "Stalled" in run(world, PAST_EVERY_TIMEOUT)
    if "then run `kmod-operator retry POLICY`" in advice or (is_stalled and "`kmod-operator retry`" in advice):
        world.retry()
    assert run(world, PAST_EVERY_TIMEOUT) == {"Ready": "Ready"}, world.operator.status()["conditions"]
    assert admin.reasons() == {"Ready"}
