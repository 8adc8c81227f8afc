# A driver of your own and nothing else, with one image for RHEL 9's kernels and another for Ubuntu's.
apiVersion: intel.com/v1alpha1
kind: ClusterPolicy
metadata:
  name: driver
spec:
  nodeSelector:
    example.com/accelerator: "true"
  kernelModule:
    moduleName: xe
    image: registry.example.com/xe:1.0-${KERNEL_FULL_VERSION}
    kernelMappings:
    - regexp: '\.el9.*\.x86_64$'
      containerImage: registry.example.com/xe-el9:1.0-${KERNEL_FULL_VERSION}
    - regexp: '^6\.8\..*-generic$'
