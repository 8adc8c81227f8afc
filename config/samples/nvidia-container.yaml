# NVIDIA's precompiled driver container, which loads by itself, and the device plugin. See docs/recipes/nvidia-container.md.
apiVersion: intel.com/v1alpha1
kind: ClusterPolicy
metadata:
  name: nvidia
spec:
  nodeSelector:
    # Any label of your own will do. docs/recipes/nvidia.md says how Node Feature Discovery sets this one.
    feature.node.kubernetes.io/pci-10de.present: "true"
  tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  upgradePolicy:
    # The container installs its packages at each start.
    loadTimeout: 20m
    verify:
      # The runtime adds nvidia-smi and its libraries.
      image: docker.io/library/debian:12
      command: [nvidia-smi]
      resources:
        limits: {nvidia.com/gpu: "1"}
  operands:
  - name: driver
    role: Driver
    template:
      spec:
        hostPID: true
        # It stops its daemons and unloads in this time.
        terminationGracePeriodSeconds: 120
        initContainers:
        - name: remove-nouveau
          image: nvcr.io/nvidia/driver:580-${KERNEL_FULL_VERSION}-ubuntu24.04
          command: [sh, -c, "[ ! -d /sys/module/nouveau ] || rmmod nouveau"]
          securityContext: {privileged: true}
        containers:
        - name: driver
          image: nvcr.io/nvidia/driver:580-${KERNEL_FULL_VERSION}-ubuntu24.04
          securityContext: {privileged: true}
          startupProbe:
            # It mounts its root last, after fabric manager has started.
            exec:
              command: [sh, -c, "[ /run/nvidia/driver -ef / ] && nvidia-smi"]
            periodSeconds: 10
            timeoutSeconds: 60
            failureThreshold: 120
          volumeMounts:
          - {name: run, mountPath: /run/nvidia, mountPropagation: Bidirectional}
          # The kernel must find the firmware on the node before that mount is there.
          - {name: firmware, mountPath: /lib/firmware}
          - {name: firmware-path, mountPath: /sys/module/firmware_class/parameters/path}
          - {name: log, mountPath: /var/log}
        volumes:
        - {name: run, hostPath: {path: /run/nvidia, type: DirectoryOrCreate}}
        - {name: firmware, hostPath: {path: /run/nvidia/driver/lib/firmware, type: DirectoryOrCreate}}
        - {name: firmware-path, hostPath: {path: /sys/module/firmware_class/parameters/path}}
        - {name: log, hostPath: {path: /var/log}}
  - name: device-plugin
    resources: [nvidia.com/gpu]
    template:
      spec:
        initContainers:
        # Puts nvidia-cdi-hook on the node and makes the control devices. It leaves the runtime's configuration alone.
        - name: toolkit
          image: nvcr.io/nvidia/k8s/container-toolkit:v1.20.0
          env:
          - {name: NO_DAEMON, value: "true"}
          - {name: NO_RUNTIME_CONFIG, value: "true"}
          - {name: DEV_ROOT_CTR_PATH, value: /run/nvidia/driver}
          securityContext: {privileged: true}
          volumeMounts:
          - {name: driver, mountPath: /run/nvidia/driver, mountPropagation: HostToContainer}
          - {name: toolkit, mountPath: /usr/local/nvidia}
        containers:
        - name: device-plugin
          image: nvcr.io/nvidia/k8s-device-plugin:v0.20.0
          env:
          - {name: DEVICE_LIST_STRATEGY, value: cdi-cri}
          - {name: NVIDIA_DRIVER_ROOT, value: /run/nvidia/driver}
          - {name: NVIDIA_CDI_HOOK_PATH, value: /usr/local/nvidia/toolkit/nvidia-cdi-hook}
          securityContext: {privileged: true}
          volumeMounts:
          - {name: driver, mountPath: /driver-root, mountPropagation: HostToContainer}
          - {name: cdi, mountPath: /var/run/cdi}
          - {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins}
        volumes:
        - {name: driver, hostPath: {path: /run/nvidia/driver, type: Directory}}
        - {name: toolkit, hostPath: {path: /usr/local/nvidia, type: DirectoryOrCreate}}
        - {name: cdi, hostPath: {path: /var/run/cdi, type: DirectoryOrCreate}}
        - {name: device-plugins, hostPath: {path: /var/lib/kubelet/device-plugins}}
