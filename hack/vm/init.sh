#!/bin/sh
# Process 1 of a guest that has no init system.
export PATH=/usr/sbin:/usr/bin:/sbin:/bin
mount -t proc proc /proc
mount -t sysfs sys /sys
mount -t securityfs security /sys/kernel/security
mount -t cgroup2 cgroup /sys/fs/cgroup
mount -t devtmpfs dev /dev
mount -t tmpfs run /run
mkdir -p /dev/pts
mount -t devpts pts /dev/pts
mount --bind -o ro /lib/modules /lib/modules
mount -t 9p -o trans=virtio,ro,msize=512000 shared /shared
mount --bind -o ro /lib/firmware /lib/firmware
mount --make-rshared /
python3 /sbin/lab-shell &
wait
