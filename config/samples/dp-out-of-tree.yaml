# Intel's GPU device plugin, started on each node once an out-of-tree driver is loaded there.
apiVersion: intel.com/v1alpha1
kind: ClusterPolicy
metadata:
  name: gpu
spec:
  resourceRegistration: dp
  useNFDLabeling: true
  kernelModule:
    image: registry.example.com/xe:1.0-${KERNEL_FULL_VERSION}
    firmwarePath: /firmware
    parameters: [force_probe=e20b]
