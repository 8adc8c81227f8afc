"""Every reason that the operator gives: what it means, and what to do about it.

The commands print the cures as next steps, and docs/reasons.md is made from all of this.
tests/unit/test_advice.py brings reasons about, follows their cures, and checks that the policy becomes Ready.
"""

from typing import NamedTuple


class Reason(NamedTuple):
    meaning: str
    cure: str


_WAIT = "Nothing. It clears by itself."
# A revision that has failed is not tried again unasked, since each try takes a node out of service.
_RETRY = "If the policy stays Stalled, run `kmod-operator retry`."
# A node keeps what it has pulled, and a pod the files that it has copied.
_NEW_TAG = "Give the fixed image a new tag."
_BUILDS_AGAIN = "The build is tried again by itself. To try at once, run `kmod-operator retry POLICY`."
_OTHER_POLICY = "Nothing, unless the policy that the message names is stalled. If it is, fix that one."
_REVERT_OR_RETRY = "Revert the change if it was the cause. If it was not, run `kmod-operator retry`."
_CHECK_ACCESS = "Check the operator's RBAC, and that the API server is up."

REASONS = {
    "Nodes": {
        "NoKernelMapping": Reason(
            "No entry of kernelMappings matches the node's kernel.",
            "Add a mapping for this kernel. You can test it first with `kmod-operator plan -f FILE --kernel KERNEL`.",
        ),
        "TaintNotTolerated": Reason(
            "The node has a taint that the policy does not tolerate.",
            "Add the taint to spec.tolerations, or leave the node out with spec.nodeSelector.",
        ),
        "Conflict": Reason(
            "Another policy, or a KMM Module, has the same module or plugin on the node.",
            "Narrow one of the two node selectors. If the other is a KMM Module, you can take it over instead: see "
            "docs/moving-from-kmm.md.",
        ),
        "NodeDown": Reason(
            "The node is not Ready.",
            "Bring the node back, or delete the Node object. A node that returns catches up by itself.",
        ),
        "Held": Reason("The node has the policy's hold label.", "Remove the node's hold label when it may change."),
        "AwaitingVersionLabel": Reason(
            "The policy has a version and no upgradePolicy, so you move each node yourself.",
            "Stop the node's workloads, then set the label that the message names.",
        ),
        "SelectorMatchesNothing": Reason(
            "The selector now matches no node. That may be a typo, so no driver is unloaded.",
            "Correct spec.nodeSelector. If every node is meant to leave, annotate the policy "
            "kmod.intel.com/allow-leave=true.",
        ),
        "LeavingHeld": Reason(
            "More than maxUnavailable nodes would leave the policy within an hour, so the rest wait.",
            "Correct spec.nodeSelector or the nodes' labels. If they are all meant to leave, annotate the policy "
            "kmod.intel.com/allow-leave=true, and remove the annotation afterwards.",
        ),
        "DependentsRemain": Reason(
            "The driver is to be removed, but another policy's driver on the node depends on it.",
            "Delete the dependent policy first, or take it off the node, or edit its dependsOn.",
        ),
        "NodeSilent": Reason(
            "The node still shows Ready, but its kubelet has stopped renewing its Lease.",
            "Look at the node's console, since it may have hung. Check that its kubelet can reach the API server.",
        ),
        "LeaseUnreadable": Reason(
            "The operator cannot read a node's Lease, so it cannot tell that the node is alive.",
            "If that is forbidden, apply this release's RBAC. Otherwise check the API server.",
        ),
        "FewerDevices": Reason(
            "The node offers fewer devices than it did before.",
            "Read the plugin's log and the node's kernel log. If a device is gone for good, run `kmod-operator "
            "reload NODE` to count them again.",
        ),
        "AwaitingHandover": Reason(
            "The node is passing from one policy to another, and waits for the other one.",
            "Nothing, unless the policy that the message names is stalled or lacks a toleration. If so, fix that "
            "one. Deleting both policies unloads the driver, unless the old one has the keep-drivers annotation.",
        ),
        "AwaitingDependency": Reason(
            "The node does not yet have the driver of a policy in dependsOn.",
            "Nothing, unless the policy that the message names is stalled or does not select the node. If so, fix "
            "that one.",
        ),
        "NoNodesSelected": Reason(
            "No node matches the policy.",
            "Check spec.nodeSelector. With useNFDLabeling, also check that Node Feature Discovery has labelled the "
            "nodes.",
        ),
    },
    "Images and pods": {
        "ImagePullFailed": Reason(
            "A node cannot pull an image.",
            f"Push the image, or fix its name or spec.pullSecret. The pod's Events say more. {_RETRY}",
        ),
        "ImageUnusable": Reason(
            "The driver's files cannot be copied out of its image, or cannot be read.",
            f"Build the image on a base that has /bin/sh and cp, with modules that modinfo can read. {_NEW_TAG}",
        ),
        "BuildPending": Reason("The driver is still being built, signed or compiled.", _WAIT),
        "BuildFailed": Reason(
            "The image could not be built or signed.",
            "Read the build pod's log, in the operator's namespace. Fix the cause, then run `kmod-operator retry "
            "POLICY`. The operator's builds are also tried again by themselves, but KMM's are not.",
        ),
        "BuildInputMissing": Reason(
            "A build needs something that is missing, such as its ConfigMap or a Secret.",
            "Create or set what the message names. The build then starts by itself.",
        ),
        "RegistryDenied": Reason(
            "The registry refused a build's pull or push.",
            "Put credentials that can pull and push the image in kernelModule.pushSecret, and credentials for its "
            "base images in spec.pullSecret. Some registries need the repository to be created first. "
            f"{_BUILDS_AGAIN}",
        ),
        "NoPushSecret": Reason(
            "The policy builds images and has a pullSecret, but no pushSecret.",
            "Name a separate Secret in kernelModule.pushSecret, and give spec.pullSecret credentials that can only "
            "pull.",
        ),
        "NoUserNamespaces": Reason(
            "A build needs user namespaces, and its node has them turned off.",
            "Raise user.max_user_namespaces on the nodes that build, or choose other nodes with "
            f"kernelModule.buildNodeSelector. {_BUILDS_AGAIN}",
        ),
        "Starved": Reason(
            "A build or a compile was killed, or ran out of memory or disk.",
            "Raise kernelModule.buildLimits, or make room on the node. It is tried again by itself.",
        ),
        "IgnoredByKMM": Reason(
            "KMM builds this policy's images, and ignores one of your build settings.",
            "Set kernelModule.pushSecret. The operator then builds the images itself.",
        ),
        "RegistryUntrusted": Reason(
            "The registry's TLS certificate is not trusted.",
            "Put the registry's CA into the ConfigMap kmod-operator-ca, under a key that ends in .crt. Or set "
            f"registryTLS. {_BUILDS_AGAIN}",
        ),
        "RegistryUnreachable": Reason(
            "The registry does not answer.",
            f"Check the registry, its name, and the operator's proxy variables. {_BUILDS_AGAIN}",
        ),
        "BadSigningKey": Reason(
            "The key or certificate for signing modules cannot be used.",
            f"Fix the Secret, or the node's own key, that the message names. {_BUILDS_AGAIN}",
        ),
        "NothingToSign": Reason(
            "The image lacks the files that are to be signed.", "Fix sign.filesToSign, or the Dockerfile."
        ),
        "ImageOutdated": Reason(
            "The image in the registry was built from another Dockerfile or other settings.",
            "Give the image a new tag, to have it built and rolled out. Or run `kmod-operator rebuild POLICY`, which "
            "replaces it in the registry and reloads no node.",
        ),
        "ImageShared": Reason(
            "One built image's name is used for several kernels or architectures.",
            "Put ${KERNEL_FULL_VERSION} into the image's name, and give each architecture its own name. If the image "
            "holds the modules for all of them, do nothing.",
        ),
        "HeadersMissing": Reason(
            "The node lacks the kernel headers that DKMS needs.",
            "Install that kernel's headers on the node. It is tried again within five minutes.",
        ),
        "CompileFailed": Reason(
            "The DKMS source does not compile for this kernel.",
            f"Use a source that builds for this kernel, in an image with a suitable compiler. {_NEW_TAG}",
        ),
        "KernelNotInstalled": Reason(
            "A kernel in upcomingKernels can be checked only on a node that has it installed.",
            "Install that kernel on the nodes without booting it, or take it out of upcomingKernels.",
        ),
        "Checking": Reason("The driver for an upcoming kernel is being checked.", _WAIT),
        "PodCannotStart": Reason(
            "One of the operator's pods cannot be created, scheduled or started.",
            "Fix what the message names. For Pod Security, label the operator's namespace "
            f"pod-security.kubernetes.io/enforce=privileged. {_RETRY}",
        ),
        "UnreadableReport": Reason(
            "The agent on the node ended without a result that the operator can read.",
            f"The agent runs again by itself. If this keeps happening, read its container's log. {_RETRY}",
        ),
        "AgentError": Reason(
            "The agent on the node met an unexpected error.",
            f"Fix what the message names. The usual cause is a full disk under /var/lib. {_RETRY}",
        ),
    },
    "Loading": {
        "WrongKernel": Reason(
            "The modules in the image were built for another kernel.",
            f"Narrow the mapping, or build the modules against this kernel's headers. {_NEW_TAG}",
        ),
        "OutOfTurn": Reason(
            "The node has rebooted, and the drivers that this one depends on must load first.",
            "Nothing. The driver loads once they have.",
        ),
        "KernelMismatch": Reason(
            "The node has booted another kernel than its driver pod was made for.",
            "Nothing. The node gets the pod for its new kernel.",
        ),
        "NoModulesForKernel": Reason(
            "The image has no modules for the node's kernel.",
            f"Put the modules under /opt/lib/modules/<uname -r> in the image. {_NEW_TAG}",
        ),
        "ModuleNotInImage": Reason(
            "The image has no module of that name.",
            f"Fix moduleName or modules, or add the module to the image. {_NEW_TAG}",
        ),
        "ModuleNotOnHost": Reason(
            "The policy asks for one of the host's own modules, and the host lacks it.",
            "Fix the module's name, or install the host's package that has it, or leave the node out with "
            f"spec.nodeSelector. {_RETRY}",
        ),
        "AlreadyLoaded": Reason(
            "Something else has already loaded the module, with other parameters.",
            "List the module in inTreeModulesToRemove, to have it loaded again with the policy's parameters. Or "
            f"remove those parameters. {_RETRY}",
        ),
        "BuiltIn": Reason(
            "The driver is built into the node's kernel, so it cannot be replaced.",
            "Boot a kernel that has the driver as a module, or leave the node out with spec.nodeSelector. With "
            f"source: Host, set its parameters on the kernel's command line. {_RETRY}",
        ),
        "BlacklistFailed": Reason(
            "The blacklist file cannot be written on the node.",
            "Make the node's /etc/modprobe.d writable, or move the file that the message names, or unset "
            f"kernelModule.blacklist. {_RETRY}",
        ),
        "MissingDependency": Reason(
            "The driver needs a module that neither the image nor the host has.",
            f"Add that module to the image, under a new tag. Or install the host's extra kernel modules. {_RETRY}",
        ),
        "UnknownSymbol": Reason(
            "The driver needs a kernel symbol that no loaded module exports.",
            "Ship the module that exports the symbol in the image, and list its in-tree version in "
            f"inTreeModulesToRemove. {_NEW_TAG}",
        ),
        "BadParameter": Reason(
            "The module does not accept one of the parameters.",
            "Fix kernelModule.parameters. `modinfo -p` lists those that the module has.",
        ),
        "MissingFirmware": Reason(
            "The driver needs firmware that was not found.",
            f"Put the file under firmwarePath in the image, with the name that the kernel asks for. {_NEW_TAG}",
        ),
        "KeyRejected": Reason(
            "The kernel refuses the module, since no key that it trusts has signed it.",
            "Sign the modules with a key that the node trusts, under a new tag. Or enrol their key on the node. With "
            f"dkms, that is the node's own DKMS key. {_RETRY}",
        ),
        "ChainMemberFailed": Reason(
            "A module that must load before the main one has failed.",
            "Fix the module that the message names. The message also has that module's own reason.",
        ),
        "ModuleInUse": Reason(
            "Something still uses the old driver, so the node keeps it.",
            "If another module uses it, list that in inTreeModulesToRemove. If a pod does, select it with "
            "upgradePolicy.podSelector. Otherwise stop what uses it. In each case, then run `kmod-operator retry "
            "POLICY`. For a NIC with links on top, such as a vxlan, set kernelModule.loadAtBoot and strategy: "
            "Reboot.",
        ),
        "CutOff": Reason(
            "The node lost its connection to the API server in the change, and put its old driver back.",
            "Fix the driver, under a new tag. If the driver was being removed and the NIC has no other, install one "
            "or keep the node in the policy. If you are deleting the policy, you can annotate it "
            f"kmod.intel.com/keep-drivers=true instead. {_RETRY}",
        ),
        "APIServerAway": Reason(
            "The API server did not answer after the driver was loaded, and the driver may not be the cause.",
            "Nothing. The agent tries the driver again.",
        ),
        "Barred": Reason(
            "The node crashed or lost power twice in a row soon after loading this driver, and will not load it again.",
            "Read the kernel log of the node's earlier boots, and fix the driver under a new tag. If the driver was "
            "not the cause, run `kmod-operator retry`.",
        ),
        "CannotLoadAtBoot": Reason(
            "The node cannot be set up to load the driver at boot. It may lack systemd.",
            "Fix what the message names, or unset kernelModule.loadAtBoot.",
        ),
        "HostOptionsDropped": Reason(
            "The node's modprobe.d has options for the driver, which KMM would leave out.",
            "Put those options into kernelModule.parameters, or remove them from the node, or set "
            "kernelModule.loader to DaemonSet.",
        ),
        "DevicesNotBound": Reason(
            "The driver is loaded, but has not taken all of its devices.",
            "Read the kernel log in the message. Fix force_probe, or fix the firmware or device IDs under a new tag. "
            "If the driver is not meant to take those devices, set kernelModule.requireDevices to false. If a device "
            "was unbound by hand, bind it again or set its driver_override. If the cause is elsewhere on the host, "
            f"fix it and reboot the node. {_RETRY}",
        ),
        "KernelOops": Reason(
            "The driver crashed in the kernel.", "Fix the driver, give its image a new tag, and reboot the node."
        ),
        "UnknownBuild": Reason(
            "The loaded module is neither the one in the image nor the host's own.",
            f"Find what loaded it, or check whether the image's tag has moved. Then reboot the node. {_RETRY}",
        ),
        "ModulesDisabled": Reason(
            "The node does not let any pod load a kernel module.",
            "Leave the node out with spec.nodeSelector, and install the driver in the way that its operating system "
            f"provides. If kernel.modules_disabled is set, unset it and reboot. {_RETRY}",
        ),
        "LoadFailed": Reason(
            "The module did not load.",
            "Read the kernel log in the message, or with KMM the log of its worker pod. Fix the host, or fix the "
            f"image under a new tag. {_RETRY}",
        ),
        "LoadTimeout": Reason(
            "The driver was not loaded within loadTimeout.",
            "Look at the node's loader pod, or KMM's worker pod. If KMM has made none, read KMM's log. If the load "
            f"hangs, reboot the node. If it is only slow, raise upgradePolicy.loadTimeout. {_RETRY}",
        ),
        "WrongModule": Reason(
            "The driver was unloaded or replaced, or lost a device, after it had loaded.",
            f"Find what on the host does that, and stop it. The driver is loaded again by itself. {_RETRY}",
        ),
        "RebootLoop": Reason(
            "The node rebooted several times while it was loading the driver.",
            "Read the kernel log of the previous boot, since the driver may crash the node. If so, fix it under a "
            "new tag. If not, run `kmod-operator retry`.",
        ),
        "PostLoadFailed": Reason(
            "The postLoad hook failed.",
            "Fix kernelModule.postLoad, or what its log in the message names. The hook runs again by itself, so it "
            f"must be safe to run twice. {_RETRY}",
        ),
        "PreUnloadFailed": Reason(
            "The preUnload hook failed, so the node keeps its driver.",
            "Fix what the hook's log in the message names, and run `kmod-operator retry POLICY`. Or fix "
            "kernelModule.preUnload.",
        ),
        "HostServiceFailed": Reason(
            "A unit in hostServices could not be stopped or started.",
            f"Run `journalctl -u UNIT` on the node to see why. Fix the unit or the driver. {_RETRY}",
        ),
        "DriverOperandFailed": Reason(
            "The pod of a Driver operand does not start or become ready.",
            f"Fix the Driver operand's image or template, or what the message names. Its pod's log says more. {_RETRY}",
        ),
        "Quarantined": Reason(
            "The driver failed on this node, or the node went down with it, so the node does not get it again.",
            "Fix the driver under a new tag, or run `kmod-operator retry`.",
        ),
    },
    "Rollouts": {
        "ImageCheckFailed": Reason(
            "The new image failed its check, before any node was changed.",
            f"Fix what the message names. If you change the image, give it a new tag. {_RETRY}",
        ),
        "CheckTimeout": Reason(
            "The image check did not finish in time.",
            f"Look at the check pod, or KMM's pull pod, and fix what holds it up. {_RETRY}",
        ),
        "RolloutStopped": Reason(
            "The node waits, because the rollout has failed or halted on other nodes.",
            "Fix what failed, which `kmod-operator status` shows. Or run `kmod-operator retry`.",
        ),
        "RolloutHalted": Reason(
            "Too many nodes went down, rebooted or were deleted after their change. Healthy nodes stay as they are.",
            "Find out why those nodes were lost. If the change was the cause, run `kmod-operator undo POLICY`. If it "
            "was not, run `kmod-operator retry`.",
        ),
        "NodesKeepGoing": Reason(
            "Something else has removed or rebooted three changed nodes in a row.",
            "Find what removes or reboots them, such as an autoscaler that ignores the do-not-remove annotations. "
            "Then run `kmod-operator retry`.",
        ),
        "JoinersLost": Reason(
            "Three new nodes in a row went down or rebooted soon after they got the driver.",
            "Look at their consoles, since the driver may crash them. If so, change the driver. If not, run "
            "`kmod-operator retry`.",
        ),
        "NoCanary": Reason(
            "No node that canary.nodeSelector matches can take the change.",
            "Bring up a node that canary.nodeSelector matches, or correct or remove that selector.",
        ),
        "NodeLost": Reason(
            "The node went down during its change, or soon after.",
            "The change may have hung it. If it still exists, look at its console. Then reboot the node, or delete it. "
            f"{_REVERT_OR_RETRY}",
        ),
        "NodeRebooted": Reason(
            "The node rebooted unasked during its change, or soon after.",
            f"Read the kernel log of its last boot, since the change may have crashed it. {_REVERT_OR_RETRY}",
        ),
        "NodeVanished": Reason(
            "The node was deleted during its change, or soon after.", f"Find out why it was deleted. {_REVERT_OR_RETRY}"
        ),
        "OperandFailed": Reason(
            "The pod of an operand, such as the device plugin, does not start or become ready.",
            f"Fix the operand's image or settings, or what the message names. Its pod's log says more. {_RETRY}",
        ),
        "DependentFailed": Reason(
            "A driver that depends on this one does not work with the new version.",
            "Give the dependent policy a driver that works with this one, or fix this one. Then run `kmod-operator "
            "retry POLICY`.",
        ),
        "DevicesMissing": Reason(
            "The node offers fewer devices after its change than before, or has lost them all.",
            "Read the plugin's log and the node's kernel log, and check dp.allowIDs and denyIDs. If a device is gone "
            "for good, run `kmod-operator reload NODE` to count them again, or take the node out of the policy.",
        ),
        "BudgetSpent": Reason(
            "maxUnavailable is used up by nodes that will not recover by themselves.",
            "Bring the nodes back, or raise maxUnavailable. If they were deleted, `kmod-operator retry` forgets "
            "them, but it also tries a failed revision again.",
        ),
        "DrainBlocked": Reason(
            "A pod that uses the driver cannot be evicted, or does not end.",
            "Let the pod finish, or delete it. If the message quotes an error from the API server, fix its cause: a "
            "PodDisruptionBudget, two of them for one pod, a webhook, or the operator's RBAC.",
        ),
        "ConsumerReturns": Reason(
            "A pod that uses the driver would come straight back if it were evicted.",
            "Stop it from tolerating kmod.intel.com/upgrading and replace its pods, or take it off the node. A "
            "DaemonSet can select on the policy's ready label instead. If the pod needs no driver, narrow "
            "podSelector.",
        ),
        "AwaitingConsumer": Reason(
            "A pod that uses the driver is protected from eviction, so its node waits for it to end.",
            "Nothing, if the pod will end by itself. Otherwise delete it, or set upgradePolicy.evictUnmanaged to true.",
        ),
        "ConsumerProtected": Reason(
            "A pod that uses the driver has no controller or asks not to be disrupted, and has not ended within "
            "drainTimeout.",
            "Let the pod finish, or delete it. Or set upgradePolicy.evictUnmanaged to true.",
        ),
        "AwaitingBudget": Reason("maxUnavailable is used up, by nodes that are on their way back.", _OTHER_POLICY),
        "AwaitingPolicy": Reason("Another policy is changing the node.", _OTHER_POLICY),
        "AwaitingWindow": Reason(
            "No maintenance window is open.", "Nothing. To start sooner, edit upgradePolicy.windows."
        ),
        "BadWindow": Reason(
            "A maintenance window has a bad schedule or time zone.",
            "Fix that entry of upgradePolicy.windows. Until then only rollbacks start.",
        ),
        "AwaitingReboot": Reason(
            "The strategy is OnNextBoot, so each node changes when it next reboots.",
            "Reboot the nodes in your own way, or run `kmod-operator reload NODE` for one.",
        ),
        "AwaitingCanaries": Reason("The nodes that canary.nodeSelector matches go first.", _WAIT),
        "AwaitingZone": Reason("Another zone goes first.", _WAIT),
        "AwaitingJobs": Reason(
            "A node waits for a pod that upgradePolicy.waitFor selects.",
            "Nothing. To go on sooner, end the pod, or set upgradePolicy.waitFor.timeout.",
        ),
        "Paused": Reason("The rollout is paused.", "Set upgradePolicy.paused to false when it may go on."),
        "VerifyFailed": Reason(
            "Your test pod, from upgradePolicy.verify, failed on a changed node.",
            "Fix the driver, or upgradePolicy.verify. If neither was the cause, run `kmod-operator retry`.",
        ),
        "RebootStuck": Reason(
            "A node that was to reboot has not done so, or has not come back, within loadTimeout.",
            "Reboot the node by hand, or raise loadTimeout if it is only slow, and then run `kmod-operator retry "
            "POLICY`.",
        ),
        "OperandStuck": Reason(
            "An operand's pod does not stop.", "Find out why that pod is still terminating on the node, and let it end."
        ),
        "UnloadFailed": Reason(
            "The driver could not be unloaded.", "Something still uses the driver. Stop it, or reboot the node."
        ),
        "UnloadStuck": Reason(
            "The unload has not finished in time.", "Look at the node's unload pod, or check that KMM is running."
        ),
        "VersionUnchanged": Reason(
            "The driver was edited but its version was not, and the policy has no upgradePolicy.",
            "Change kernelModule.version with the edit, or add an upgradePolicy.",
        ),
        "RecreateRequired": Reason(
            "The policy's KMM Module has no version, so KMM would reload every node at once for this edit.",
            "Annotate the policy kmod.intel.com/take-over=MODULE, which reloads each node twice, within "
            "maxUnavailable. Or, in a maintenance window, annotate it kmod.intel.com/allow-recreate=true.",
        ),
        "UnknownPhase": Reason(
            "Another release of the operator left the node in a phase that this one does not know.",
            "Run that release again. Or check that the node works, and remove its state annotation.",
        ),
        "NodesAbandoned": Reason(
            "The policy was deleted while these nodes were down, so they may still have its driver.",
            "Reboot those nodes when they return, unless they have rebooted already.",
        ),
    },
    "The policy": {
        "InvalidPolicy": Reason(
            "A field of the policy is not valid.",
            "Fix the field that the message names. Until then the policy changes nothing.",
        ),
        "DependencyMissing": Reason(
            "A policy in dependsOn does not exist, or has no driver.",
            "Apply that policy, or take it out of dependsOn. Meanwhile nodes keep the driver that they have.",
        ),
        "DependencyCycle": Reason(
            "Policies depend on each other in a circle.",
            "Take one of those policies out of the dependsOn that names it.",
        ),
        "KMMNotInstalled": Reason(
            "The policy asks for KMM as its loader, and the cluster has no KMM.",
            "Install KMM, or set kernelModule.loader to Auto.",
        ),
        "BeyondKMM": Reason(
            "The policy has a setting that KMM lacks, so the operator's own DaemonSets load the driver.",
            "Nothing. To have KMM load the driver, remove the setting that the message names.",
        ),
        "KMMNotWorking": Reason(
            "KMM's CRDs are installed, but its controller does not act.", "Check KMM's controller, or remove its CRDs."
        ),
        "KMMUnavailable": Reason("The operator cannot read KMM's objects.", _CHECK_ACCESS),
        "ModuleNameTaken": Reason(
            "Someone else's KMM Module has the name that this policy's Module needs.",
            "Give the policy another name, or set kernelModule.loader to DaemonSet.",
        ),
        "ForeignModuleUnloads": Reason(
            "KMM would unload another Module's driver when this policy taints a node.",
            "Give that Module a toleration for the key kmod.intel.com/upgrading. That reloads nothing.",
        ),
        "ModuleRemoved": Reason(
            "Someone deleted the policy's KMM Module, so KMM unloads the driver.",
            "Nothing. The driver is loaded again once KMM has unloaded it. Find out who deleted the Module.",
        ),
        "APIUnavailable": Reason(
            "The operator cannot read something that it needs from the API server.", _CHECK_ACCESS
        ),
        "WriteRefused": Reason(
            "The API server, or a webhook, refused one of the operator's writes.",
            "Fix the cause that the error message gives. The write is tried again by itself.",
        ),
        "NamespaceTerminating": Reason(
            "The operator's namespace is being deleted, so no pod can start to unload a driver.",
            "Annotate the policy kmod.intel.com/keep-drivers=true. Each node then keeps its driver until it reboots. "
            "See docs/uninstall.md.",
        ),
        "OperandFallback": Reason(
            "operandsManagedBy is KMM, but KMM cannot run the plugin, so the operator does.",
            "Install or upgrade KMM, or set operandsManagedBy to Operator. With kubeletRootDir, postLoad or a Driver "
            "operand, only Operator works.",
        ),
        "TemplateRefused": Reason(
            "The API server refuses an operand's pod template.",
            "Fix the template, or create what it names. Until then no part of the edit rolls out.",
        ),
        "ConfigMapMissing": Reason(
            "An operand's template names a ConfigMap that does not exist.",
            "Create it in the operator's namespace, or mark it optional. Until then no part of the edit rolls out.",
        ),
        "NoReadinessProbe": Reason(
            "A driver container has no readiness probe, so nothing shows whether its driver works.",
            "Give the container a probe that passes only once its driver works.",
        ),
        "OperandMatchesNothing": Reason(
            "An operand's own nodeSelector or affinity keeps it off all of the policy's nodes.",
            "Fix the template's nodeSelector or affinity, or remove the operand.",
        ),
        "UndrainedConsumers": Reason(
            "Pods on a changing node use a device that no policy names, so they are not evicted.",
            "If those pods need this driver, name their resource or DRA driver in spec.operands.",
        ),
        "LabelNotPaused": Reason(
            "A label in pauseLabels cannot be changed to keep other pods off the node.",
            "Take it out of pauseLabels, or select the nodes by another label, or shorten its value.",
        ),
        "PreUnloadOverruled": Reason(
            "The preUnload hook failed, and the driver was unloaded anyway.",
            "On the node, check whatever the hook should have stopped or unmounted.",
        ),
        "FirmwareNotFound": Reason(
            "The driver lists firmware files that neither the image nor the node has.",
            "If your devices need those files, put them under firmwarePath in the image.",
        ),
        "NotKeptYet": Reason(
            "Nodes do not load the new driver at boot yet, since it is still on trial.",
            "Nothing. They do from ten soaks after the last node loaded it.",
        ),
        "NotLoadedAtBoot": Reason(
            "The node did not load the driver at boot, although loadAtBoot is set.",
            "Fix what the message names. On the node, `journalctl -u kmod-operator-boot` says more.",
        ),
        "DefaultModuleName": Reason(
            "moduleName is not set, so it defaults to xe, but the policy has no Intel GPU operands.",
            "Set kernelModule.moduleName. If you do mean xe, write that, and use kubectl apply.",
        ),
        "DRANotAvailable": Reason(
            "The policy asks for Dynamic Resource Allocation, which the cluster lacks.",
            "Use Kubernetes 1.34 or later, or resourceRegistration: dp.",
        ),
        "NFDNotInstalled": Reason(
            "useNFDLabeling is set, and the cluster has no Node Feature Discovery.",
            "Install Node Feature Discovery, or unset useNFDLabeling.",
        ),
        "PrometheusNotInstalled": Reason(
            "prometheusIntegration is set, and the cluster has no Prometheus operator.",
            "Install the Prometheus operator, or unset prometheusIntegration.",
        ),
        "KueueNotInstalled": Reason(
            "enableKueue is set, and the cluster has no Kueue.", "Install Kueue, or unset enableKueue."
        ),
        "BadConfigMapOverride": Reason(
            "The ConfigMap in xpu.configMapOverride is missing or not valid.",
            "Create or fix the ConfigMap. Meanwhile running pods stay as they are.",
        ),
        "BadRevision": Reason(
            "A stored revision of the policy cannot be read.", "Nothing. It is deleted, so you cannot roll back to it."
        ),
        "DriftRepaired": Reason(
            "Someone changed an object or a node label that the operator manages, and it was changed back.",
            "Edit the policy, and not its objects or its node labels.",
        ),
        "UnclearAnnotation": Reason(
            "An annotation of the policy is neither true nor false.", "Set the annotation to true or false."
        ),
        "NoEffect": Reason(
            "A field is set, but does nothing with the policy's other settings.",
            "Remove the field, or set what it needs.",
        ),
        "InternalError": Reason(
            "The operator has met a bug, and leaves this policy as it is.",
            "Report it, with the archive from `kmod-operator gather`. The operator's log has the trace.",
        ),
        "NewerRelease": Reason(
            "A newer release of the operator has written this policy's state.",
            "Install the newer operator again. Until then the policy changes nothing, even if you delete it.",
        ),
    },
    "Virtualization": {
        "NoCPUSupport": Reason(
            "The node's CPU offers no hardware virtualization. The node is usually a VM itself.",
            "Turn on nested virtualization and restart the node, or accept emulation on it.",
        ),
        "DisabledInFirmware": Reason(
            "Virtualization is turned off in the machine's firmware.", "Turn on VT-x or SVM in the firmware."
        ),
        "KVMModuleMissing": Reason(
            "The host's kernel has no KVM modules.",
            "Install the host's package with the KVM modules, and delete the node's kvm pod.",
        ),
        "KVMUnavailable": Reason(
            "/dev/kvm cannot be opened.", "Fix what the kernel log in the message names, and delete the node's kvm pod."
        ),
        "NoDevice": Reason(
            "The node has no device with the ID in physicalFunction.",
            "Nothing, if the node should have none. Otherwise check physicalFunction against `lspci -nn`.",
        ),
        "NoIOMMU": Reason(
            "The IOMMU is off, so the device cannot be passed to a VM.",
            "Turn on VT-d or AMD-Vi in the firmware. On Intel, also boot with intel_iommu=on.",
        ),
        "Denylisted": Reason(
            "vfio-pci refuses this device, as unsafe to give to untrusted VMs.",
            "Set allowDenylisted, if you trust every VM. If vfio-pci is already in use, boot the node with "
            "vfio-pci.disable_denylist=1.",
        ),
        "TooFewFunctions": Reason(
            "The device has fewer virtual functions than the policy asks for.",
            "Lower virtualFunctions, or turn on SR-IOV in the firmware.",
        ),
        "NoDeviceDriver": Reason(
            "The device has no driver, and needs one to create virtual functions.",
            "Install the device's driver on the host, or load it with kernelModule.",
        ),
        "DriverNotLoaded": Reason(
            "Passthrough waits for the policy's driver to load.", "Fix the policy's driver first."
        ),
        "VFIOUnavailable": Reason(
            "The vfio-pci module does not load.",
            "Install the host's vfio-pci module, and delete the node's passthrough pod.",
        ),
        "DeviceBusy": Reason(
            "A VM is using a virtual function that has to change.",
            "Stop the VM that uses the function. The agent tries again by itself.",
        ),
        "DeviceRefused": Reason(
            "The device's driver refused the services or the number of virtual functions.",
            "Ask for services and a number that this kernel and device support. If you fix the host instead, delete "
            "the node's passthrough pod.",
        ),
        "NotAdvertised": Reason(
            "The functions are ready, but KubeVirt does not offer them on the node.",
            "Delete the node's virt-handler pod, which looks for devices only when it starts.",
        ),
        "KubeVirtNotInstalled": Reason(
            "permitInKubeVirt is set, and the cluster has no KubeVirt.", "Install KubeVirt, or unset permitInKubeVirt."
        ),
        "KubeVirtConflict": Reason(
            "KubeVirt already offers this device under another name.",
            "Use that name as resourceName, or remove KubeVirt's other entry.",
        ),
    },
}

# The cures alone: by group and reason, and by reason.
ADVICE = {title: {name: reason.cure for name, reason in group.items()} for title, group in REASONS.items()}
CURES = {reason: cure for group in ADVICE.values() for reason, cure in group.items()}
