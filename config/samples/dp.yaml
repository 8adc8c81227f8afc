# Intel's GPU device plugin and XPU Manager, on the kernel's own driver. See docs/recipes/intel.md.
apiVersion: intel.com/v1alpha1
kind: ClusterPolicy
metadata:
  name: gpu
spec:
  resourceRegistration: dp
  resourceMonitoring: true
  useNFDLabeling: true
