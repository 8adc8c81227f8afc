# QEMU that prefers a node with KVM, and still starts, emulated, on any other.
# Opening the host's /dev/kvm needs a privileged pod, or a device plugin that offers it.
apiVersion: batch/v1
kind: Job
metadata:
  name: qemu
spec:
  template:
    spec:
      restartPolicy: Never
      affinity:
        nodeAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
          - weight: 100
            preference:
              matchExpressions:
              - {key: kmod.intel.com/kvm, operator: In, values: ["true"]}
      containers:
      - name: qemu
        # Any image with QEMU, and a guest that powers off when it is done.
        image: registry.example.com/qemu-guest:1.0
        # QEMU takes the first accelerator that works.
        command: [qemu-system-x86_64, -accel, kvm, -accel, tcg, -m, "1024", -nographic, -no-reboot, /guest.qcow2]
        securityContext:
          privileged: true
