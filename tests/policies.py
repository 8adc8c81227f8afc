"""Specs that must be accepted or refused, by the API server and by the offline commands alike."""

IMAGE = "r.example.com/xe:1"
SIGN = {
    "keySecret": {"name": "k"},
    "certSecret": {"name": "c"},
    "filesToSign": ["/opt/lib/modules/${KERNEL_FULL_VERSION}/*.ko"],
}
TLS = {"insecure": True, "insecureSkipTLSVerify": True}
BUILD = {
    "dockerfileConfigMap": {"name": "d"},
    "buildArgs": [{"name": "A", "value": "b c"}],
    "secrets": [{"name": "s"}],
    "baseImageRegistryTLS": TLS,
}

EVERY_DRIVER_FIELD = {
    "moduleName": "ice",
    "image": "r.example.com:5000/${MOD_NAMESPACE}/ice:$KERNEL_XYZ-1",
    "imagePullPolicy": "Always",
    "kernelMappings": [
        {
            "regexp": r"^5\.14\.[[:digit:]]",
            "inTreeModulesToRemove": ["irdma", "ice"],
            "registryTLS": {"insecure": True},
            "build": BUILD,
        },
        {
            "literal": "6.12.55",
            "containerImage": f"r.example.com/ice@sha256:{'a' * 64}",
            "sign": SIGN | {"unsignedImage": IMAGE},
        },
    ],
    "inTreeModulesToRemove": ["i40e"],
    "modulesLoadingOrder": ["ice", "lib-ie"],
    "parameters": ["debug", "force_probe=!e20b,*"],
    "firmwarePath": "/opt/fw-1.0/",
    "skipTLSVerify": True,
    "serviceAccountName": "loader",
    "version": "1.0_b-2",
}


def driver(**fields):
    return {"kernelModule": {"image": IMAGE, **fields}}


def mapping(**fields):
    return driver(kernelMappings=[{"regexp": ".", **fields}])


def passthrough(**fields):
    return {
        "virtualization": {
            "passthrough": [{"resourceName": "intel.com/qat", "physicalFunction": "8086:4940", **fields}]
        }
    }


BEYOND_KMM = [
    ("dependsOn", driver() | {"dependsOn": ["ofed"]}),
    ("kernelModule.source", {"kernelModule": {"moduleName": "nvme-tcp", "source": "Host"}}),
    ("kernelModule.modules", driver(modules=[{"name": "lnet", "parameters": ["networks=o2ib0(ib0), tcp0(eth0)"]}])),
    *(("kernelModule.parameters", driver(parameters=[p])) for p in ("a=b c", 'a="b c"', "a=b\tc", "a=voilà")),
    ("kernelModule.blacklist", driver(blacklist=["nouveau"])),
    ("kernelModule.hostNetwork", driver(hostNetwork=True)),
    ("kernelModule.kernelMappings", {"kernelModule": {"kernelMappings": [{"regexp": ".", "dkms": {"image": IMAGE}}]}}),
]
ACCEPTED = [
    *(spec for _, spec in BEYOND_KMM),
    driver(loader="KMM", source="Image", hostNetwork=False, modules=[], blacklist=[]),
    driver(loader="KMM", parameters=["networks=o2ib0(ib0)", "cpu_pattern=0[0-15]", "a=$(id);`id`'", 'a="b"', "a="]),
    driver(modules=[{"name": f"{n:055}", "parameters": ["a=" + "b c" * 20] * 64} for n in range(64)]),
    {},
    {"kernelModule": EVERY_DRIVER_FIELD},
    driver(kernelMappings=[{"regexp": f"^{n}", "containerImage": IMAGE, "sign": SIGN} for n in range(256)]),
    driver(postLoad={"command": ["ip", "link", "set", "ib0", "up"]}, preUnload={"image": IMAGE}),
    driver(hostServices=["nvidia-persistenced.service", "openibd"]),
    {"operands": [{"name": "driver", "role": "Driver", "template": {"spec": {"containers": []}}}]},
    driver(version="", firmwarePath="", modulesLoadingOrder=[], parameters=None),
    driver(upgradePolicy={"maxUnavailable": "100%", "loadTimeout": "1h30m", "leaveGracePeriod": "0s"}),
    driver(
        upgradePolicy={"maxUnavailable": 3, "podSelector": {"matchExpressions": [{"key": "a/b", "operator": "Exists"}]}}
    ),
    {
        "resourceRegistration": "dp",
        "dp": {"plugin": "", "denyIDs": ["0x1234"], "allowIDs": []},
        "xpu": {"configMapOverride": ""},
    },
    {
        "tolerations": [
            {"operator": "Exists"},
            {"key": "a.b/c", "value": "d", "effect": "NoExecute", "tolerationSeconds": 0},
        ]
    },
    driver(upgradePolicy={"soak": "0s", "maxFailures": 0}),
    {"upgradePolicy": {"soak": "1h", "maxFailures": "0%"}},
    {"nodeSelector": {"node-role.kubernetes.io/control-plane": ""}},
    {"operands": [{"name": "n" * 63, "template": {"spec": {"containers": [{"name": "c", "image": "i"}]}}}]},
    {"operands": [{"name": "a", "resources": ["amd.com/gpu"]}, {"name": "b", "draDriver": "gpu.amd.com"}]},
    {"kubeletRootDir": "/var/lib/k0s/.kubelet/"},
]

REFUSED = [
    ("kernelModule.image", {"kernelModule": {}}),
    ("operands[0].role", {"operands": [{"name": "driver", "role": "driver", "template": {"spec": {}}}]}),
    (
        "upgradePolicy",
        {
            "upgradePolicy": {"strategy": "Reboot"},
            "operands": [{"name": "d", "role": "Driver", "template": {"spec": {}}}],
        },
    ),
    ("kernelModule.postLoad", driver(postLoad={})),
    ("kernelModule.preUnload.image", driver(preUnload={"image": "r/hook"})),
    *(("kernelModule.hostServices", driver(hostServices=[unit])) for unit in ("--all", "a b", "*")),
    ("operands[0]", {"operands": [{"name": "driver", "role": "Driver", "resources": ["a.com/b"]}]}),
    ("kernelModule.image", {"kernelModule": {"kernelMappings": [{"regexp": ".", "build": BUILD}]}}),
    *(
        ("kernelModule.image", driver(image=image))
        for image in ("r/xe", "r:5000/xe", "r/xe:", "r/xe:1 ", "-r:1", "r/xe:1\n")
    ),
    *(
        ("kernelModule.image", driver(image=f"r/xe:{tag}"))
        for tag in ("${KERNEL}", "$KERNEL_XY", "${KERNEL_X", "$", "$(id)", "1}")
    ),
    ("kernelMappings[0].containerImage", mapping(containerImage="r:5000/xe")),
    ("kernelMappings[0].regexp", mapping(literal="6.1")),
    *(
        ("kernelMappings[0].regexp", mapping(regexp=pattern))
        for pattern in ("", "(", "(?=6)", r"(a)\1", r"\C", "a{2000}")
    ),
    ("kernelMappings[0].sign.filesToSign", mapping(sign=SIGN | {"filesToSign": []})),
    *(
        ("sign.filesToSign[0]", mapping(sign=SIGN | {"filesToSign": [f]}))
        for f in ("/lib/a.ko", "/opt/../a", "/opt/$X", "/opt/a;b")
    ),
    ("build.dockerfileConfigMap.name", mapping(build={"dockerfileConfigMap": {"name": ""}})),
    ("kernelModule.kernelMappings", driver(kernelMappings=[{"regexp": "."}] * 257)),
    *(
        ("kernelModule.modulesLoadingOrder", driver(modulesLoadingOrder=o))
        for o in (["xe"], ["a", "xe"], ["xe", "a", "a"])
    ),
    *(
        ("kernelModule.moduleName", driver(moduleName=name))
        for name in ("", "-r", "a b", "xe;id", "../xe", "xe\n", "x" * 56)
    ),
    ("kernelModule.inTreeModulesToRemove[0]", driver(inTreeModulesToRemove=["--all"])),
    *(
        ("kernelModule.parameters[0]", driver(parameters=[p]))
        for p in ("-f", "a b=c", "=1", "a=1\nb=2", "a=1\n", "a=\0", 'a=5"', 'a=x "y z"')
    ),
    ("kernelModule.modules[0].parameters[0]", driver(modules=[{"name": "a", "parameters": ['a=x" b=1']}])),
    ("kernelModule.modules[0].name", driver(modules=[{"name": "-a"}])),
    ("kernelModule.modules", driver(modules=[{"name": "a-b"}, {"name": "a_b"}])),
    ("kernelModule.modules", driver(modules=[{"name": "xe"}])),
    ("kernelModule.loadAtBoot", driver(loadAtBoot=True, upgradePolicy={"strategy": "OnNextBoot"})),
    ("dependsOn", {"dependsOn": ["ofed"]}),
    ("kernelModule.upcomingKernels[0]", driver(upcomingKernels=["../6.8.0"])),
    (
        "kernelModule.kernelMappings[0].dkms",
        driver(kernelMappings=[{"regexp": ".", "dkms": {"image": IMAGE}, "sign": SIGN}]),
    ),
    ("kernelModule.blacklist[0]", driver(blacklist=["a\ninstall b /bin/sh"])),
    ("kernelModule.image", driver(source="Host")),
    ("kernelModule.firmwarePath", {"kernelModule": {"source": "Host", "firmwarePath": "/fw"}}),
    ("kernelModule.kernelMappings", {"kernelModule": {"source": "Host", "kernelMappings": [{"literal": "6"}]}}),
    *((field, spec | {"kernelModule": spec["kernelModule"] | {"loader": "KMM"}}) for field, spec in BEYOND_KMM),
    *(
        ("kernelModule.firmwarePath", driver(firmwarePath=p))
        for p in ("fw", "/", "/a/../b", "/a b", "/a;id", "/*", "/$HOME")
    ),
    *(("kernelModule.version", driver(version=version)) for version in ("1.0+git", "-1", "v" * 64, 1.5)),
    ("kernelModule.loader", driver(loader="kmm")),
    ("kernelModule.imag", driver(imag="x")),
    *(
        ("upgradePolicy.maxUnavailable", driver(upgradePolicy={"maxUnavailable": n}))
        for n in (0, -1, "0%", "101%", "5", "x")
    ),
    *(("upgradePolicy.loadTimeout", driver(upgradePolicy={"loadTimeout": t})) for t in ("0s", "10", "1d", 10)),
    *(("upgradePolicy.maxFailures", driver(upgradePolicy={"maxFailures": n})) for n in (-1, "101%", "5", "01%")),
    ("upgradePolicy.soak", driver(upgradePolicy={"soak": "1d"})),
    ("upgradePolicy", driver() | {"upgradePolicy": {}}),
    ("podSelector.matchLabels", driver(upgradePolicy={"podSelector": {}})),
    ("operandsManagedBy", driver(loader="DaemonSet") | {"operandsManagedBy": "KMM"}),
    ("operands", {"operands": [{"name": "a", "draDriver": "a"}] * 2}),
    ("operands[0].name", {"operands": [{"name": "a.b", "draDriver": "a"}]}),
    ("operands[0].template", {"operands": [{"name": "a"}]}),
    ("operands[0].resources[0]", {"operands": [{"name": "a", "resources": ["cpu"]}]}),
    ("operands[0].draDriver", {"operands": [{"name": "a", "draDriver": "a/b"}]}),
    *(("kubeletRootDir", {"kubeletRootDir": path}) for path in ("kubelet", "/", "/a/../b", "/a b")),
    ("resourceMonitoring", {"resourceMonitoring": True}),
    ("nodeSelector", {"nodeSelector": {"a b": "c"}}),
    ("nodeSelector", {"nodeSelector": {"a": True}}),
    ("tolerations[0].operator", {"tolerations": [{"value": "a"}]}),
    ("tolerations[0].operator", {"tolerations": [{"key": "a", "operator": "Gt"}]}),
    ("tolerations[0].value", {"tolerations": [{"key": "a", "operator": "Exists", "value": "b"}]}),
    ("tolerations[0].effect", {"tolerations": [{"key": "a", "tolerationSeconds": 1}]}),
    ("dp.denyIDs", {"dp": {"allowIDs": ["0x1234"], "denyIDs": ["0x1235"]}}),
    ("dp.allowIDs[0]", {"dp": {"allowIDs": ["1234 -v"]}}),
    ("health.checkIntervalSeconds", {"health": {"checkIntervalSeconds": 0}}),
    ("kueue.equalResources", {"kueue": {"equalResources": [{"name": "a", "localQueues": []}] * 2}}),
    ("passthrough[0].physicalFunction", passthrough(physicalFunction="../4940")),
    ("passthrough[0].services", passthrough(services="sym,asym")),
    (
        "virtualization.passthrough",
        {"virtualization": {"passthrough": passthrough()["virtualization"]["passthrough"] * 2}},
    ),
]
