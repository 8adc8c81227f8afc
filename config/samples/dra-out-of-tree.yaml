# Intel's GPU DRA plugin, on an out-of-tree driver that is upgraded two nodes at a time.
apiVersion: intel.com/v1alpha1
kind: ClusterPolicy
metadata:
  name: gpu
spec:
  resourceRegistration: dra
  resourceMonitoring: true
  useNFDLabeling: true
  kernelModule:
    image: registry.example.com/xe:1.0-${KERNEL_FULL_VERSION}
    inTreeModulesToRemove: [xe, drm_gpuvm]
    modulesLoadingOrder: [xe, drm_gpuvm]
    upgradePolicy:
      maxUnavailable: 2
      drainTimeout: 1h
