# KVM wherever the CPU has it, and QAT virtual functions for KubeVirt.
apiVersion: intel.com/v1alpha1
kind: ClusterPolicy
metadata:
  name: vms
spec:
  virtualization:
    kvm: true
    passthrough:
    - resourceName: intel.com/qat
      physicalFunction: "8086:4940"
      virtualFunctions: 16
      services: sym;asym
    permitInKubeVirt: true
