# NVIDIA's open modules, compiled on each node, with their libraries and the device plugin. See docs/recipes/nvidia.md.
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
  kernelModule:
    moduleName: nvidia
    modules:
    - name: nvidia-uvm
    - name: nvidia-modeset
    kernelMappings:
    # Debian 12's kernels. The image is from dkms-image/Containerfile.
    - regexp: '^6\.1\.0-|deb12'
      dkms: {image: "registry.example.com/nvidia-dkms:535.261.03"}
    firmwarePath: /firmware
    blacklist: [nouveau]
    requireDevices: true
    upgradePolicy:
      # This pod must succeed on each changed node before workloads return.
      verify:
        # The runtime adds nvidia-smi and its libraries.
        image: docker.io/library/debian:12
        command: [nvidia-smi]
        resources:
          limits: {nvidia.com/gpu: "1"}
  # Pods that run on each node. They start after the modules have loaded, and stop before an unload.
  operands:
  - name: userspace
    # Part of the driver: it starts first, and restarts only after a drain.
    role: Driver
    template:
      spec:
        containers:
        - name: userspace
          # From nvidia-userspace/Containerfile. Change its version and the modules' in one edit.
          image: registry.example.com/nvidia-userspace:535.261.03
          securityContext: {privileged: true}
          startupProbe:
            exec:
              command: [sh, -c, "[ /run/nvidia/driver/dev -ef /dev ]"]
            periodSeconds: 5
            failureThreshold: 60
          volumeMounts:
          - {name: run, mountPath: /run/nvidia, mountPropagation: Bidirectional}
        volumes:
        - {name: run, hostPath: {path: /run/nvidia, type: DirectoryOrCreate}}
  - name: device-plugin
    # Pods that use this are evicted before the driver changes.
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
