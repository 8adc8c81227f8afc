# NVIDIA's DOCA driver container and the RDMA device plugin, with a Lustre client on top. See docs/recipes/rdma-lustre.md.
apiVersion: v1
kind: ConfigMap
metadata:
  name: rdma-devices
  namespace: kmod-operator
data:
  config.json: |
    {"configList": [{"resourceName": "ib0", "rdmaHcaMax": 64, "selectors": {"ifNames": ["ib0"]}}]}
---
apiVersion: intel.com/v1alpha1
kind: ClusterPolicy
metadata:
  name: rdma
spec:
  nodeSelector:
    example.com/infiniband: "true"
  # Such nodes mostly have GPUs.
  tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  - {key: amd.com/gpu, operator: Exists, effect: NoSchedule}
  upgradePolicy:
    loadTimeout: 15m
  operands:
  - name: doca
    role: Driver
    template:
      spec:
        hostNetwork: true
        terminationGracePeriodSeconds: 300
        containers:
        - name: doca
          image: registry.example.com/doca-driver:doca3.3.0-26.01-1.0.0.0-0-${KERNEL_FULL_VERSION}-ubuntu24.04-amd64
          env:
          # By default it leaves its modules loaded when it is stopped.
          - {name: RESTORE_DRIVER_ON_POD_TERMINATION, value: "true"}
          securityContext: {privileged: true}
          startupProbe:
            # Lustre cannot load before ib0 has its address.
            exec:
              command: [sh, -c, "[ -e /run/mellanox/drivers/.driver-ready ] && ip -4 address show ib0 up | grep -q inet"]
            initialDelaySeconds: 10
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 90
          volumeMounts:
          - {name: run, mountPath: /run/mellanox/drivers, mountPropagation: Bidirectional}
          - {name: etc, mountPath: /host/etc}
          - {name: usr, mountPath: /host/usr}
          - {name: modules, mountPath: /host/lib/modules}
          - {name: udev, mountPath: /host/lib/udev}
          - {name: run-udev, mountPath: /run/udev, readOnly: true}
          - {name: network, mountPath: /etc/network}
          - {name: ib-core, mountPath: /etc/modprobe.d/ib_core.conf}
          - {name: infiniband, mountPath: /dev/infiniband}
        volumes:
        - {name: run, hostPath: {path: /run/mellanox/drivers, type: DirectoryOrCreate}}
        - {name: etc, hostPath: {path: /etc}}
        - {name: usr, hostPath: {path: /usr}}
        - {name: modules, hostPath: {path: /lib/modules}}
        - {name: udev, hostPath: {path: /lib/udev}}
        - {name: run-udev, hostPath: {path: /run/udev}}
        - {name: network, hostPath: {path: /etc/network}}
        - {name: ib-core, hostPath: {path: /etc/modprobe.d/ib_core.conf, type: FileOrCreate}}
        - {name: infiniband, hostPath: {path: /dev/infiniband, type: DirectoryOrCreate}}
  - name: device-plugin
    resources: [rdma/ib0]
    template:
      spec:
        hostNetwork: true
        containers:
        - name: device-plugin
          image: nvcr.io/nvidia/mellanox/k8s-rdma-shared-dev-plugin:network-operator-v26.1.2
          securityContext: {privileged: true}
          volumeMounts:
          - {name: config, mountPath: /k8s-rdma-shared-dev-plugin}
          - {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins}
          - {name: registry, mountPath: /var/lib/kubelet/plugins_registry}
          - {name: dev, mountPath: /dev}
        volumes:
        - {name: config, configMap: {name: rdma-devices}}
        - {name: device-plugins, hostPath: {path: /var/lib/kubelet/device-plugins}}
        - {name: registry, hostPath: {path: /var/lib/kubelet/plugins_registry}}
        - {name: dev, hostPath: {path: /dev}}
---
apiVersion: intel.com/v1alpha1
kind: ClusterPolicy
metadata:
  name: lustre
spec:
  nodeSelector:
    example.com/infiniband: "true"
  tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  - {key: amd.com/gpu, operator: Exists, effect: NoSchedule}
  dependsOn: [rdma]
  kernelModule:
    moduleName: lustre
    # Built against that DOCA's symbols.
    image: registry.example.com/lustre-client:2.16-doca3.3.0-${KERNEL_FULL_VERSION}
    modules:
    - name: lnet
      parameters: ["networks=o2ib0(ib0)"]
    # Lustre asks for the rest by name, and the node's modprobe would not find them. This one must come first.
    - name: ko2iblnd
      parameters: [peer_credits=32]
    - name: mgc
    - name: osc
    - name: mdc
    - name: lov
    - name: lmv
    # LNet starts during the load, and looks for ib0 in the network namespace of whatever loads it.
    hostNetwork: true
    # With no image these run on the node, which needs mount.lustre and lctl.
    postLoad:
      command:
      - sh
      - -ec
      - |
        mkdir -p /mnt/lustre
        until mountpoint -q /mnt/lustre; do mount -t lustre 192.0.2.1@o2ib0:/scratch /mnt/lustre || sleep 10; done
    preUnload:
      command:
      - sh
      - -ec
      - |
        umount --all --types lustre
        # Its devices go some time after the last mount, and hold the modules until then.
        while lctl device_list 2>/dev/null | grep .; do sleep 2; done
    upgradePolicy:
      # A mount is no extended resource, so name the pods that must go before the client is unloaded.
      podSelector:
        matchLabels:
          example.com/mounts-lustre: "true"
