# AMD's amdgpu driver, built in the cluster for Ubuntu 24.04, with its device plugin and exporter. See docs/recipes/amd.md.
apiVersion: v1
kind: ConfigMap
metadata:
  name: amdgpu
  namespace: kmod-operator
data:
  dockerfile: |
    FROM docker.io/library/ubuntu:24.04 AS compiler
    ARG KERNEL_FULL_VERSION
    ARG REPOSITORY
    ARG VERSION
    ENV DEBIAN_FRONTEND=noninteractive
    RUN apt-get update && apt-get install -y bc bison ca-certificates curl dkms flex libelf-dev \
        "linux-headers-$KERNEL_FULL_VERSION" "linux-modules-extra-$KERNEL_FULL_VERSION"
    RUN curl -fsSo /usr/share/keyrings/amd.asc "$REPOSITORY/rocm/rocm.gpg.key" && \
        echo "deb [signed-by=/usr/share/keyrings/amd.asc] $REPOSITORY/amdgpu/$VERSION/ubuntu noble main" \
          > /etc/apt/sources.list.d/amd.list && \
        apt-get update && apt-get install -y amdgpu-dkms && dkms autoinstall -k "$KERNEL_FULL_VERSION"

    FROM docker.io/library/busybox:stable
    ARG KERNEL_FULL_VERSION
    COPY --from=compiler /lib/modules/$KERNEL_FULL_VERSION/updates /opt/lib/modules/$KERNEL_FULL_VERSION/updates
    COPY --from=compiler /lib/firmware/updates /firmwareDir/updates
---
apiVersion: intel.com/v1alpha1
kind: ClusterPolicy
metadata:
  name: amd
spec:
  nodeSelector:
    # AMD's rule for Node Feature Discovery sets this. Any label of your own will do.
    feature.node.kubernetes.io/amd-gpu: "true"
  tolerations:
  - {key: amd.com/gpu, operator: Exists, effect: NoSchedule}
  # Every node gets it, so it should only pull.
  pullSecret: {name: pull}
  kernelModule:
    moduleName: amdgpu
    pushSecret: {name: push}
    kernelMappings:
    - regexp: -generic$
      containerImage: registry.example.com/amdgpu:30.20.1-${KERNEL_FULL_VERSION}
      build:
        dockerfileConfigMap: {name: amdgpu}
        buildArgs:
        # AMD's package server, or your mirror of it.
        - {name: REPOSITORY, value: "https://amd.mirror.example.com"}
        - {name: VERSION, value: 30.20.1}
    modulesLoadingOrder: [amdgpu, amdttm, amdkcl]
    # The kernel has an amdxcp of its own, which would otherwise stay loaded instead of AMD's.
    inTreeModulesToRemove: [amdgpu, amdxcp]
    # Where AMD's own images have it too.
    firmwarePath: /firmwareDir/updates
    # Keeps the in-tree amdgpu from taking the GPUs at boot.
    blacklist: [amdgpu]
    requireDevices: true
  operands:
  - name: device-plugin
    # Pods that use this are evicted before the driver changes.
    resources: [amd.com/gpu]
    template:
      spec:
        containers:
        - name: device-plugin
          image: docker.io/rocm/k8s-device-plugin:1.31.0.9
          # It asks the exporter for each GPU's health this often.
          command: [./k8s-device-plugin, -logtostderr=true, -pulse=30]
          securityContext: {privileged: true}
          volumeMounts:
          - {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins}
          - {name: sys, mountPath: /sys}
          - {name: health, mountPath: /var/lib/amd-metrics-exporter}
        volumes:
        - {name: device-plugins, hostPath: {path: /var/lib/kubelet/device-plugins}}
        - {name: sys, hostPath: {path: /sys}}
        - {name: health, hostPath: {path: /var/lib/amd-metrics-exporter, type: DirectoryOrCreate}}
  - name: exporter
    template:
      spec:
        containers:
        - name: exporter
          image: docker.io/rocm/device-metrics-exporter:v1.5.0
          workingDir: /root
          env:
          - {name: DS_NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
          - {name: METRICS_EXPORTER_PORT, value: "5000"}
          ports:
          - {name: metrics, containerPort: 5000}
          securityContext: {privileged: true}
          volumeMounts:
          - {name: dev, mountPath: /dev}
          - {name: sys, mountPath: /sys}
          - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources}
          - {name: health, mountPath: /var/lib/amd-metrics-exporter}
        volumes:
        - {name: dev, hostPath: {path: /dev}}
        - {name: sys, hostPath: {path: /sys}}
        - {name: pod-resources, hostPath: {path: /var/lib/kubelet/pod-resources}}
        - {name: health, hostPath: {path: /var/lib/amd-metrics-exporter, type: DirectoryOrCreate}}
