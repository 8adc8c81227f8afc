"""Every reason that the operator gives, with what to do about it.

The explain command prints these, and docs/reasons.md is made from them.
"""

_WAIT = "Nothing: it clears by itself."
# A revision that has failed is not tried again unasked, since each try costs a node.
_RETRY = "If the policy stays Stalled, run `kmod-operator retry`."
# A node keeps what it has pulled, and a pod the files that it has copied.
_NEW_TAG = "Give the mended image a new tag."
_BUILDS_AGAIN = "The Job tries again by itself, or at once after `kmod-operator retry POLICY`."

ADVICE = {
    "Nodes": {
        "NoKernelMapping": "Add a mapping for this kernel. Test it first with `kmod-operator plan --kernel`.",
        "TaintNotTolerated": "Add the taint to spec.tolerations, or leave the node out with spec.nodeSelector.",
        "Conflict": "Narrow one of the two selectors. If the other is a KMM Module, you can take it over instead: "
        "docs/moving-from-kmm.md says how.",
        "NodeDown": "Bring the node back, or delete the Node object. It catches up by itself.",
        "Held": "Remove the node's hold label when it may change.",
        "AwaitingVersionLabel": "Clear the node's workloads, then set the label that the message names.",
        "SelectorMatchesNothing": "Correct spec.nodeSelector, or annotate the policy kmod.intel.com/allow-leave=true.",
        "LeavingHeld": "Correct spec.nodeSelector or the nodes' labels. If they are all to leave, annotate the policy "
        "kmod.intel.com/allow-leave=true, and remove that once they have.",
        "DependentsRemain": "Delete the dependent policy first, or take it off the node, or edit its dependsOn.",
        "NodeSilent": "Read the node's console: it may hang. Check that its kubelet can reach the API server.",
        "LeaseUnreadable": "Apply this release's RBAC, which lets the operator get Leases.",
        "FewerDevices": "Read the plugin's log and the node's kernel log. If a device is gone for good, "
        "`kmod-operator reload NODE` counts them afresh.",
        "AwaitingHandover": "Nothing, unless the policy that is named is stalled or lacks a toleration. "
        "Then mend that one. Deleting both policies unloads the driver, unless the old one has keep-drivers.",
        "AwaitingDependency": "Nothing, unless the policy that is named is stalled or does not select the node. "
        "Then mend that one.",
        "NoNodesSelected": "Check spec.nodeSelector, and with useNFDLabeling that NFD has labelled the nodes.",
    },
    "Images and pods": {
        "ImagePullFailed": f"Push the image, or mend its name or spec.pullSecret. The pod's Events say more. {_RETRY}",
        "ImageUnusable": "Build the image on a base with /bin/sh and cp, and with modules that modinfo can read. "
        f"{_NEW_TAG}",
        "BuildPending": _WAIT,
        "BuildFailed": "Mend the cause, then run `kmod-operator retry POLICY`. The log of the build pod, in the "
        "operator's namespace, has more. Our own Job also tries again by itself, and KMM's does not.",
        "BuildInputMissing": "Create or give what the message names. The build then starts by itself.",
        "RegistryDenied": "Give kernelModule.pushSecret credentials that can pull and push the image, and "
        f"spec.pullSecret ones for its base images. Some registries want the repository created first. {_BUILDS_AGAIN}",
        "NoPushSecret": "Give kernelModule.pushSecret a Secret of its own, and let spec.pullSecret only pull.",
        "NoUserNamespaces": "Raise user.max_user_namespaces on the nodes that build, or name others in "
        f"kernelModule.buildNodeSelector. {_BUILDS_AGAIN}",
        "Starved": "Raise kernelModule.buildLimits, or make room on the node. It is tried again by itself.",
        "IgnoredByKMM": "Set kernelModule.pushSecret, with which the operator's own Jobs build.",
        "RegistryUntrusted": "Put the registry's CA into ConfigMap kmod-operator-ca, under a key that ends in .crt, or "
        f"set registryTLS. {_BUILDS_AGAIN}",
        "RegistryUnreachable": f"Check the registry, its name, and the operator's proxy variables. {_BUILDS_AGAIN}",
        "BadSigningKey": f"Mend the Secret, or the node's own key, that the message names. {_BUILDS_AGAIN}",
        "NothingToSign": "Mend sign.filesToSign, or the Dockerfile.",
        "ImageOutdated": "Give the image a new tag, which builds it and rolls it out. Or run "
        "`kmod-operator rebuild POLICY`, which replaces it in the registry and reloads no node.",
        "ImageShared": "Put ${KERNEL_FULL_VERSION} into the image's name, and give each architecture its own name. "
        "Nothing, if the image holds the modules for them all.",
        "HeadersMissing": "Install that kernel's headers on the node. It is tried again within five minutes.",
        "CompileFailed": f"Use a source that builds for this kernel, in an image whose compiler fits it. {_NEW_TAG}",
        "KernelNotInstalled": "Install that kernel on the nodes without booting it, or take it out of upcomingKernels.",
        "Checking": _WAIT,
        "PodCannotStart": "Mend what the message names. For Pod Security, label the operator's namespace "
        f"pod-security.kubernetes.io/enforce=privileged. {_RETRY}",
        "UnreadableReport": f"The agent runs again by itself. If it persists, read its container's log. {_RETRY}",
        "AgentError": f"Mend what the message names; a full disk under /var/lib is the usual cause. {_RETRY}",
    },
    "Loading": {
        "WrongKernel": f"Narrow the mapping, or build the modules against this kernel's headers. {_NEW_TAG}",
        "OutOfTurn": "Nothing: the node has rebooted, and gets a new pod once the drivers beneath have loaded.",
        "KernelMismatch": "Nothing: the node has a new kernel, and gets that kernel's pod.",
        "NoModulesForKernel": f"Put the modules under /opt/lib/modules/<uname -r> in the image. {_NEW_TAG}",
        "ModuleNotInImage": f"Mend moduleName or modules, or add the module to the image. {_NEW_TAG}",
        "ModuleNotOnHost": "Mend the module's name, or install the host's package that has it, or leave the node out "
        f"with spec.nodeSelector. {_RETRY}",
        "AlreadyLoaded": "List the module in inTreeModulesToRemove, to have it loaded again with the policy's "
        f"parameters. Or take those parameters out. {_RETRY}",
        "BuiltIn": "Boot a kernel that has the driver as a module, or leave the node out with spec.nodeSelector. "
        f"With source: Host, set its parameters on the kernel's command line. {_RETRY}",
        "BlacklistFailed": "Make the node's /etc/modprobe.d writable, or move away the file that the message names, or "
        f"unset kernelModule.blacklist. {_RETRY}",
        "MissingDependency": "Add the module to the image, under a new tag. Or install the host's extra kernel "
        f"modules. {_RETRY}",
        "UnknownSymbol": "Ship the module that exports it, and list the in-tree one in inTreeModulesToRemove. "
        f"{_NEW_TAG}",
        "BadParameter": "Mend kernelModule.parameters; `modinfo -p` lists them.",
        "MissingFirmware": "Put the file under firmwarePath in the image, by the name that the kernel asks for. "
        f"{_NEW_TAG}",
        "KeyRejected": "Sign the modules with a key that the node trusts, under a new tag. Or enrol their key on the "
        f"node; for dkms, that is the node's own DKMS key. {_RETRY}",
        "ChainMemberFailed": "Mend the module that the message names; its own reason follows there.",
        "ModuleInUse": "List a holder in inTreeModulesToRemove, or a pod in upgradePolicy.podSelector, or stop what "
        "uses the module, and then run `kmod-operator retry POLICY`. For a NIC with links on top, set "
        "kernelModule.loadAtBoot and strategy: Reboot.",
        "CutOff": "Mend the build under a new tag. If the node has no other driver for its NIC, install one, or keep "
        f"the node in the policy, or in a deletion annotate the policy kmod.intel.com/keep-drivers=true. {_RETRY}",
        "APIServerAway": "Nothing: the API server did not answer after a swap, and the agent tries the build again.",
        "Barred": "Read the kernel log of the node's earlier boots, and mend the driver under a new tag. If it was not "
        "the cause, run `kmod-operator retry`.",
        "CannotLoadAtBoot": "Mend what the message names, or unset kernelModule.loadAtBoot.",
        "HostOptionsDropped": "Put those options into kernelModule.parameters, or take them off the node, or set "
        "kernelModule.loader to DaemonSet.",
        "DevicesNotBound": "Read the kernel's words in the message, and mend force_probe, or the firmware or device "
        "IDs under a new tag. If the driver is not meant to take those devices, set kernelModule.requireDevices to "
        "false. Bind again a device that was unbound by hand, or set its driver_override. For any other cause on the "
        f"host, mend it and reboot the node. {_RETRY}",
        "KernelOops": "The driver crashed in the kernel. Mend the build, give it a new tag, and reboot the node.",
        "UnknownBuild": "Neither the image's build nor the host's is running. Find what loaded it, or whether the "
        f"image's tag has moved; then reboot the node. {_RETRY}",
        "ModulesDisabled": "No pod can load a module on this node. Leave it out with spec.nodeSelector, and install "
        "the driver as its operating system provides. If kernel.modules_disabled is set, unset it and reboot. "
        f"{_RETRY}",
        "LoadFailed": "Read the kernel log in the message, or with KMM its worker pod's log. Mend the host, or the "
        f"image under a new tag. {_RETRY}",
        "LoadTimeout": "Look at the node's loader pod or KMM's worker pod; if KMM has made none, read KMM's log. "
        f"Reboot a node whose load hangs, or raise upgradePolicy.loadTimeout for a slow one. {_RETRY}",
        "WrongModule": "Find what on the host unloads or replaces it, and stop that. It is loaded again by itself. "
        f"{_RETRY}",
        "RebootLoop": "The driver may crash the node: read the previous boot's kernel log. Mend it under a new tag, "
        "or if it was not the cause, run `kmod-operator retry`.",
        "PostLoadFailed": "Mend kernelModule.postLoad, or what its last words name. It runs again by itself, so it "
        f"must bear being run twice. {_RETRY}",
        "PreUnloadFailed": "The node keeps its driver. Mend what the hook's last words name, and run "
        "`kmod-operator retry POLICY`. Or mend kernelModule.preUnload.",
        "HostServiceFailed": f"On the node, `journalctl -u UNIT` says why. Mend the unit or the driver. {_RETRY}",
        "DriverOperandFailed": "Mend the Driver operand's image or template, or what the message names. Its pod's log "
        f"says more. {_RETRY}",
        "Quarantined": "The driver failed on the node, or the node was lost on it. "
        "Mend the driver under a new tag, or run `kmod-operator retry`.",
    },
    "Rollouts": {
        "ImageCheckFailed": "No node was touched. Mend what the message names, and give an image that has changed a "
        f"new tag. {_RETRY}",
        "CheckTimeout": f"Look at the check pod or KMM's pull pod, and mend what holds it up. {_RETRY}",
        "RolloutStopped": "Mend what failed in the policy, or run `kmod-operator retry`.",
        "RolloutHalted": "Find why those nodes were lost. If the change was the cause, run "
        "`kmod-operator undo POLICY`, and otherwise `kmod-operator retry`.",
        "NodesKeepGoing": "Find what removes or reboots changed nodes, such as an autoscaler that ignores the "
        "do-not-remove annotations. Then run `kmod-operator retry`.",
        "JoinersLost": "The driver may crash new nodes: read their consoles. Change it, or if it was not the cause, "
        "run `kmod-operator retry`.",
        "NoCanary": "Bring up a node that canary.nodeSelector matches, or correct or remove that selector.",
        "NodeLost": "The change may hang the node: read its console. Then reboot the node, or delete it. Revert the "
        "change, or if it was not the cause, run `kmod-operator retry`.",
        "NodeRebooted": "The change may crash the node: read the last boot's kernel log. Revert the change, or if it "
        "was not the cause, run `kmod-operator retry`.",
        "NodeVanished": "Find out why the node was deleted. Revert the change, or if it was not the cause, run "
        "`kmod-operator retry`.",
        "OperandFailed": "Mend the operand's image or settings, or what the message names. Its pod's log says more. "
        f"{_RETRY}",
        "DependentFailed": "Give the dependent policy a build for this driver, or mend this driver. Then run "
        "`kmod-operator retry POLICY`.",
        "DevicesMissing": "Read the plugin's log and the node's kernel log, and check dp.allowIDs and denyIDs. "
        "If a device is gone for good, `kmod-operator reload NODE` counts them afresh.",
        "BudgetSpent": "Bring the nodes back, or raise maxUnavailable. `kmod-operator retry` forgets deleted nodes, "
        "but also tries a failed revision again.",
        "DrainBlocked": "Let the pod finish, or delete it. Or mend what the API server's words name: "
        "a disruption budget, two budgets for one pod, a webhook, or the operator's RBAC.",
        "ConsumerReturns": "Stop it tolerating kmod.intel.com/upgrading and replace its pods, or take it off the node. "
        "A DaemonSet may instead select on the policy's ready label. If it needs no driver, narrow podSelector.",
        "AwaitingConsumer": "Nothing, if the pod will end by itself. Otherwise as for ConsumerProtected.",
        "ConsumerProtected": "Let the pod finish, or delete it. Or set upgradePolicy.evictUnmanaged to true.",
        "AwaitingBudget": "Nothing, unless the policy that is named is stalled. Then mend that one.",
        "AwaitingPolicy": "Nothing, unless the policy that is named is stalled. Then mend that one.",
        "AwaitingWindow": "Nothing, or edit upgradePolicy.windows to start sooner.",
        "BadWindow": "Mend that entry of upgradePolicy.windows. Until then no change starts, but for rollbacks.",
        "AwaitingReboot": "Reboot the nodes in your own way, or use `kmod-operator reload` on one.",
        "AwaitingCanaries": _WAIT,
        "AwaitingZone": _WAIT,
        "AwaitingJobs": "Nothing, or end the pod, or set upgradePolicy.waitFor.timeout.",
        "VerifyFailed": "Mend the driver, or upgradePolicy.verify. If the cause lay elsewhere, "
        "run `kmod-operator retry`.",
        "RebootStuck": "Reboot the node by hand, or raise loadTimeout if it is only slow, "
        "and then run `kmod-operator retry POLICY`.",
        "OperandStuck": "Find why that pod is still terminating on the node, and let it end.",
        "UnloadFailed": "Something still uses the driver. Stop it, or reboot the node.",
        "UnloadStuck": "Look at the node's unload pod, or check that KMM is running.",
        "VersionUnchanged": "Change kernelModule.version with the edit, or add an upgradePolicy.",
        "RecreateRequired": "Annotate the policy kmod.intel.com/take-over=MODULE, which reloads each node twice within "
        "the budget. Or, in a maintenance window, kmod.intel.com/allow-recreate=true.",
        "UnknownPhase": "Run the release that stored it. Or see that the node works, and remove its state annotation.",
        "NodesAbandoned": "Reboot those nodes when they return, if they did not reboot already.",
    },
    "The policy": {
        "InvalidPolicy": "Mend the field that the message names. Until then nothing of this policy changes.",
        "DependencyMissing": "Apply that policy, or take it out of dependsOn. Nodes keep the driver that they have.",
        "DependencyCycle": "Take one of those policies out of the dependsOn before it.",
        "KMMNotInstalled": "Install KMM, or set kernelModule.loader to Auto.",
        "BeyondKMM": "Nothing. To have KMM load the driver, remove the setting that the message names.",
        "KMMNotWorking": "Check KMM's controller, or remove its CRDs.",
        "KMMUnavailable": "Check the operator's RBAC, and the API server.",
        "ModuleNameTaken": "Give the policy another name, or set kernelModule.loader to DaemonSet.",
        "ForeignModuleUnloads": "Add a toleration for the key kmod.intel.com/upgrading to that Module, which reloads "
        "nothing.",
        "ModuleRemoved": "Nothing: the drivers return once KMM has unloaded them. Find who deleted the Module.",
        "APIUnavailable": "Check the operator's RBAC, and the API server.",
        "WriteRefused": "The message has the API server's or a webhook's own words.",
        "NamespaceTerminating": "Annotate the policy kmod.intel.com/keep-drivers=true. Each node keeps its driver "
        "until it reboots. docs/uninstall.md has the rest.",
        "OperandFallback": "Install or upgrade KMM, or set operandsManagedBy to Operator. "
        "Only the latter helps with kubeletRootDir, postLoad or a Driver operand.",
        "TemplateRefused": "Mend the template, or create what it names. Until then the whole edit waits.",
        "ConfigMapMissing": "Create it in the operator's namespace, or mark it optional. The whole edit waits for it.",
        "NoReadinessProbe": "Give the container a probe that passes only once its driver works.",
        "OperandMatchesNothing": "Mend the template's nodeSelector or affinity, or remove the operand.",
        "UndrainedConsumers": "If those pods need this driver, name what they use in spec.operands.",
        "LabelNotPaused": "Take it out of pauseLabels, select the nodes by another label, or shorten its value.",
        "PreUnloadOverruled": "Check on the node that what the hook was to stop or unmount is in order.",
        "FirmwareNotFound": "If your devices need those files, put them under firmwarePath in the image.",
        "NotKeptYet": "Nothing: a build is good ten soaks after its last node loaded it.",
        "NotLoadedAtBoot": "Mend what the message names. On the node, `journalctl -u kmod-operator-boot` has more.",
        "DefaultModuleName": "Set kernelModule.moduleName. If xe is meant, write that, and use kubectl apply.",
        "DRANotAvailable": "Use Kubernetes 1.34 or later, or resourceRegistration: dp.",
        "NFDNotInstalled": "Install Node Feature Discovery, or unset useNFDLabeling.",
        "PrometheusNotInstalled": "Install the Prometheus operator, or unset prometheusIntegration.",
        "KueueNotInstalled": "Install Kueue, or unset enableKueue.",
        "BadConfigMapOverride": "Create or mend the ConfigMap. Running pods are left as they are.",
        "BadRevision": "Nothing: it is deleted, and a rollback to it is no longer possible.",
        "DriftRepaired": "Edit the policy, and not its objects or its node labels.",
        "UnclearAnnotation": "Set the annotation to true or false.",
        "NoEffect": "Remove the field, or set what it needs.",
        "InternalError": "Report it as a bug, with the trace from the operator's log.",
        "NewerRelease": "Install the newer operator again. Until then the policy changes nothing, even if deleted.",
    },
    "Virtualization": {
        "NoCPUSupport": "Turn on nested virtualization and restart the node, or accept emulation on it.",
        "DisabledInFirmware": "Turn on VT-x or SVM in the firmware.",
        "KVMModuleMissing": "Install the host's package with the KVM modules, and delete the node's kvm pod.",
        "KVMUnavailable": "Mend what the kernel log in the message names, and delete the node's kvm pod.",
        "NoDevice": "Nothing, if the node has no such device. Otherwise check physicalFunction with `lspci -nn`.",
        "NoIOMMU": "Turn on VT-d or AMD-Vi in the firmware, and on Intel boot with intel_iommu=on.",
        "Denylisted": "Set allowDenylisted, if every VM is trusted. If vfio-pci is in use already, boot the node "
        "with vfio-pci.disable_denylist=1.",
        "TooFewFunctions": "Lower virtualFunctions, or turn on SR-IOV in the firmware.",
        "NoDeviceDriver": "Install the device's driver on the host, or load it with kernelModule.",
        "DriverNotLoaded": "Mend the policy's driver first.",
        "VFIOUnavailable": "Install the host's vfio-pci module, and delete the node's passthrough pod.",
        "DeviceBusy": "Stop the VM that holds the function. The agent tries again by itself.",
        "DeviceRefused": "Ask for services and a count that this kernel and device support. If you mend the host "
        "instead, delete the node's passthrough pod.",
        "NotAdvertised": "Delete the node's virt-handler pod, which lists devices only as it starts.",
        "KubeVirtNotInstalled": "Install KubeVirt, or unset permitInKubeVirt.",
        "KubeVirtConflict": "Use that resourceName, or remove the other entry.",
    },
}

CURES = {reason: cure for group in ADVICE.values() for reason, cure in group.items()}
