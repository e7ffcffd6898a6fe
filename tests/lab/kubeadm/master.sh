#!/bin/bash
# Gives a master its own host name and files, and then runs COMMAND as its first process. The caller
# has made the network, mount, PID and UTS namespaces. TOOLS is the folder of the test tools.
#
# Usage: master.sh NAME TOOLS COMMAND...
set -euo pipefail

name=$1
tools=$2
shift 2
home=/run/lab/$name

main() {
    # /proc is still the lab's, so this is the id by which the lab knows this process.
    read -r pid _ </proc/self/stat
    mount -t proc proc /proc
    private_files
    echo "$name" | tee /etc/hostname >/proc/sys/kernel/hostname
    private_devices
    private_units
    ln -s "$tools"/* /usr/local/bin
    echo "$pid" >"$home/pid"
    # This tells systemd to leave the kernel, the clock and the hardware alone.
    container=lab exec "$@"
}

private_files() {
    local folder overlay
    for folder in etc opt usr; do
        overlay=$home/overlay/$folder
        mkdir -p "$overlay"/{upper,work}
        mount -t overlay -o "lowerdir=/$folder,upperdir=$overlay/upper,workdir=$overlay/work" "$folder" "/$folder"
    done
    empty /var/lib /var/log /var/tmp /usr/local/bin

    # The new /run keeps the lab's scratch directory, which every master shares.
    empty /mnt
    mkdir /mnt/lab
    mount --bind /run/lab /mnt/lab
    mount --no-mtab --move /mnt /run

    # The overlay shows the machine's own files, and it may be a real master.
    rm -rf /etc/{kubernetes,sourcepin,keepalived,haproxy,default/etcd,hosts,resolv.conf,machine-id}
    cp /run/lab/{hosts,resolv.conf} /etc
    tr -d - </proc/sys/kernel/random/uuid >/etc/machine-id
    mkdir -p /etc/kubernetes/manifests
}

private_devices() {
    empty /mnt
    cp -a /dev/{null,zero,full,random,urandom,tty,kmsg} /mnt
    ln -s /proc/self/fd /mnt/fd
    ln -s /dev/null /mnt/console
    # A unit with PrivateDevices needs these.
    mkdir /mnt/{pts,shm}
    mount -t devpts -o newinstance,ptmxmode=666 devpts /mnt/pts
    ln -s pts/ptmx /mnt/ptmx
    mount --no-mtab --move /mnt /dev
}

# systemd gets the standard targets, the journal and kubelet, and none of the machine's services.
private_units() {
    empty /mnt
    cp -a /lib/systemd/system/{*.target,systemd-journald.{service,socket}} "$(dirname "$0")/kubelet.service" /mnt
    mkdir /mnt/sysinit.target.wants
    ln -s ../systemd-journald.service /mnt/sysinit.target.wants
    mount --no-mtab --move /mnt /lib/systemd/system
    empty /etc/systemd /lib/systemd/system-generators
    mkdir /etc/systemd/system
    printf '[Journal]\nReadKMsg=no\nAudit=\nStorage=volatile\n' >/etc/systemd/journald.conf
}

empty() {
    local folder
    for folder; do
        mount -t tmpfs -o mode=755 empty "$folder"
    done
}

main "$@"
