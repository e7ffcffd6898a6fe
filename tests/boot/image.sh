#!/bin/bash
# Builds the Debian 12 disk that the virtual machines start from, and puts their kernels beside it as
# vmlinuz-VERSION. It needs root, and the tool group `boot`.
#
# Usage: tests/boot/image.sh amd64|arm64 DIRECTORY
set -euo pipefail

here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
tools=$here/../../target/tools
arch=${1:?the architecture}
out=${2:?the directory}
tree=$out/tree
PATH=$tools/bin:$PATH

main() {
    rm -rf "$out"
    mkdir -p "$out"
    "tree_for_$arch"
    for kernel in "$tree"/boot/vmlinuz-*; do
        depmod --basedir "$tree" "${kernel##*/vmlinuz-}"
        mv "$kernel" "$out"
    done
    install "$here/guest/init.sh" "$tree/init"
    mkfs.ext4 -q -d "$tree" "$out/disk.new" 3G
    rm -r "$tree"
    mv "$out/disk.new" "$out/disk.img"
}

# A server with systemd, and the kernels of three Debian releases.
tree_for_amd64() {
    bootstrap --variant=minbase \
        --include=systemd,systemd-sysv,udev,dbus,kmod,iproute2,socat,wireguard-tools,etcd-server,containerd
    for kernel in "$tools"/pkg/linux-*; do
        cp -a "$kernel"/boot/vmlinuz-* "$tree/boot"
        # Debian 13 moved /lib under /usr.
        cp -a "$(find "$kernel" -type d -path '*/lib/modules')" "$tree/usr/lib"
    done
}

# The packages are only unpacked, since this machine cannot run their scripts.
tree_for_arm64() {
    bootstrap --variant=extract \
        --include=bash,coreutils,dash,grep,tar,mount,kmod,iproute2,socat,linux-image-cloud-arm64
    mkdir -p "$tree"/{dev,proc,run,sys,tmp}
}

# mmdebstrap mounts /proc and /dev in the tree, and those mounts must not outlive it.
bootstrap() {
    unshare --mount mmdebstrap --quiet --mode=root --architectures="$arch" "$@" \
        --dpkgopt='path-exclude=/usr/share/locale/*' --dpkgopt='path-exclude=/usr/share/doc/*' \
        bookworm "$tree" "$tools/apt/bookworm/sources.list"
}

main
