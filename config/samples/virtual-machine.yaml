# An unprivileged KubeVirt machine with one of the QAT functions that virtualization.yaml binds.
apiVersion: kubevirt.io/v1
kind: VirtualMachine
metadata:
  name: qat
spec:
  runStrategy: Always
  template:
    spec:
      nodeSelector:
        kmod.intel.com/kvm: "true"
      # A machine with a host device cannot live-migrate.
      evictionStrategy: None
      domain:
        memory:
          guest: 2Gi
        devices:
          hostDevices:
          - {name: qat0, deviceName: intel.com/qat}
          disks:
          - {name: root, disk: {bus: virtio}}
      volumes:
      - name: root
        containerDisk:
          image: quay.io/containerdisks/fedora:latest
