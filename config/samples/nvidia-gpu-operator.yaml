# The driver alone, beside NVIDIA's GPU operator with driver.enabled=false. See docs/recipes/nvidia-gpu-operator.md.
apiVersion: intel.com/v1alpha1
kind: ClusterPolicy
metadata:
  name: nvidia
spec:
  nodeSelector:
    # The GPU operator sets this.
    nvidia.com/gpu.present: "true"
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
      pauseLabels:
      - nvidia.com/gpu.deploy.operator-validator
      - nvidia.com/gpu.deploy.container-toolkit
      - nvidia.com/gpu.deploy.device-plugin
      - nvidia.com/gpu.deploy.gpu-feature-discovery
      - nvidia.com/gpu.deploy.dcgm
      - nvidia.com/gpu.deploy.dcgm-exporter
      - nvidia.com/gpu.deploy.mig-manager
      - nvidia.com/gpu.deploy.client
  operands:
  - name: userspace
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
  # The GPU operator runs it. This says which pods to evict, and which devices must come back.
  - name: device-plugin
    resources: [nvidia.com/gpu]
