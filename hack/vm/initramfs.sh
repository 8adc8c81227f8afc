#!/busybox sh
/busybox mkdir -p /dev /root
/busybox mount -t devtmpfs dev /dev
for module in /*.ko; do /busybox insmod "$module"; done
until /busybox mount -t ext4 /dev/vda /root; do /busybox sleep 0.2; done
exec /busybox switch_root /root /sbin/lab-init
