# Modules that the nodes already have, with no image.
apiVersion: intel.com/v1alpha1
kind: ClusterPolicy
metadata:
  name: in-tree
spec:
  nodeSelector:
    example.com/storage-client: "true"
  kernelModule:
    source: Host
    moduleName: nvme-tcp
    parameters: [so_priority=1]
    modules:
    - name: br_netfilter
