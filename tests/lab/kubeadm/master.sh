#!/bin/bash
# Gives a master its own host name and files, and then runs COMMAND as its first process. The caller
# has made the network, mount, PID and UTS namespaces.
#
# Usage: master.sh NAME COMMAND...
set -euo pipefail

name=$1
shift
home=/run/lab/$name

# /proc is still the lab's, so this is the id by which the lab knows this process.
read -r pid _ </proc/self/stat
mount -t proc proc /proc
echo "$name" >/proc/sys/kernel/hostname

for folder in etc usr; do
    mkdir -p "$home/overlay/$folder"/{upper,work}
    mount -t overlay -o "lowerdir=/$folder,upperdir=$home/overlay/$folder/upper,workdir=$home/overlay/$folder/work" \
        "$folder" "/$folder"
done
mount -t tmpfs -o mode=755 lib /var/lib
mount -t tmpfs -o mode=755 log /var/log

# The new /run keeps the lab's scratch directory, which every master shares.
mount -t tmpfs -o mode=755 run /mnt
mkdir /mnt/lab
mount --bind /run/lab /mnt/lab
mount --no-mtab --move /mnt /run

# The overlay shows the machine's own files, and it may be a real master.
rm -rf /etc/{kubernetes,sourcepin,keepalived,haproxy,default/etcd,hosts,resolv.conf,machine-id}
cp /run/lab/{hosts,resolv.conf} /etc
tr -d - </proc/sys/kernel/random/uuid >/etc/machine-id
mkdir -p /etc/kubernetes/manifests
install -D "$(dirname "$0")/systemctl.sh" /usr/local/sbin/systemctl

echo "$pid" >"$home/pid"
exec "$@"
