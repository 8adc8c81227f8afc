# The device plugin and XPU Manager, on the kernel's own driver.
apiVersion: intel.com/v1alpha1
kind: ClusterPolicy
metadata:
  name: gpu
spec:
  resourceRegistration: dp
  resourceMonitoring: true
  useNFDLabeling: true
