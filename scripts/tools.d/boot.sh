# shellcheck shell=bash
# What the virtual machines of `make test-boot` need, beside the groups `kube` and `ship`.
debian bookworm mmdebstrap mmdebstrap=usr/bin/mmdebstrap mmtarfilter=usr/bin/mmtarfilter
debian bookworm 'qemu-system-x86 qemu-system-common qemu-system-data seabios' \
    qemu-system-x86_64=usr/bin/qemu-system-x86_64
system e2fsprogs mkfs.ext4=usr/sbin/mkfs.ext4
debian native kmod depmod=usr/bin/kmod

# Each release's current kernel is whichever one its metapackage depends on.
for release in bullseye bookworm trixie; do
    debian_files "linux-$release" "$release" \
        '?and(?name(^linux-image-[0-9]),?reverse-depends(?exact-name(linux-image-cloud-amd64)))'
done

# The lab's own masters run this machine's containerd. No stable release has version 2 yet.
debian_files containerd-2 sid containerd
