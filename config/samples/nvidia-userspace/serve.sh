#!/bin/sh
# Shows this container's files to the node at /run/nvidia/driver, and keeps the GPUs initialised, until it is stopped.
set -eu
root=/run/nvidia/driver
# While the GPU operator runs a driver on any node, its validator waits for this file on every node.
ready=/run/nvidia/validations/.driver-ctr-ready

withdraw() {
  rm -f "$ready"
  while mountpoint -q "$root"; do umount --lazy "$root"; done
}

# A container that was killed has left its mount.
withdraw
trap withdraw EXIT
trap 'exit 0' TERM INT

# These make the device nodes too. The daemon ends with the container, and so lets go of the module.
nvidia-modprobe --unified-memory --create-nvidia-device-file=0
nvidia-modprobe --modeset
nvidia-persistenced --persistence-mode
nvidia-smi

mkdir -p "$root" "${ready%/*}"
mount --bind / "$root"
mount --bind /dev "$root/dev"
touch "$ready"
sleep infinity &
wait
