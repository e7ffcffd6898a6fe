#!/bin/bash
# Starts containerd, and then runs COMMAND, which starts kubelet. Neither can see or change the
# machine's own cgroups or sysctls. The caller has made the network, PID and UTS namespaces, and
# private /etc, /run, /var/lib and /var/log.
#
# Usage: runtime.sh COMMAND...
# LAB_CGROUPS lists a new, empty cgroup in each hierarchy, one a line.
set -euo pipefail

if [[ $1 != --inside ]]; then
    while read -r cgroup; do
        echo $$ >"$cgroup/cgroup.procs"
    done <<<"$LAB_CGROUPS"
    exec unshare --mount --ipc --cgroup "$0" --inside "$@"
fi
shift

hierarchies=$(awk '$3 ~ /^cgroup2?$/ { print $2, $3, $4 }' /proc/self/mounts)
umount --recursive /sys
mount -t sysfs sysfs /sys
if [[ $hierarchies == "/sys/fs/cgroup cgroup2 "* ]]; then
    mount -t cgroup2 cgroup2 /sys/fs/cgroup
    # A cgroup that holds processes cannot hand its controllers down.
    mkdir /sys/fs/cgroup/node
    echo $$ >/sys/fs/cgroup/node/cgroup.procs
else
    mount -t tmpfs cgroups /sys/fs/cgroup
    while read -r path type options; do
        mkdir "$path"
        mount -t "$type" -o "$options" "$type" "$path"
    done <<<"$hierarchies"
fi

# kubelet insists on these values, which are the whole machine's. It is shown files instead.
mount --bind -o ro /proc/sys /proc/sys
for setting in vm/overcommit_memory=1 kernel/panic=10 kernel/panic_on_oops=1; do
    shown=$(mktemp -p /run)
    echo "${setting#*=}" >"$shown"
    mount --bind "$shown" "/proc/sys/${setting%=*}"
done
mount --make-rshared /

containerd --config "$(dirname "$0")/containerd.toml" >/var/log/containerd.log 2>&1 &
exec "$@"
