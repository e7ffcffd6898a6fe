#!/bin/sh
# A virtual machine's first process. On the first boot it unpacks the test's files from the second
# disk. It then runs its arguments: systemd, or the agent alone.
set -e
export PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin

mount -t devtmpfs dev /dev
mount -t proc proc /proc
mount -t sysfs sys /sys
modprobe --all virtio_pci virtio_blk virtio_console virtio_net
[ -e /opt/lab ] || tar --extract --file /dev/vda --directory / --keep-directory-symlink --no-overwrite-dir
exec "$@"
