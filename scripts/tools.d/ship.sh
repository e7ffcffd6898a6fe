# shellcheck shell=bash
# What the tests of the released files run, beside the group `kube`.
debian native 'containerd runc' containerd=usr/bin/containerd ctr=usr/bin/ctr \
    containerd-shim-runc-v2=usr/bin/containerd-shim-runc-v2 runc=usr/sbin/runc
debian native busybox-static busybox=usr/bin/busybox
debian trixie promtool promtool=usr/bin/promtool
system systemd systemd-analyze=usr/bin/systemd-analyze
conda actionlint actionlint
# CycloneDX's own validator, for the bill of materials.
pypi 'cyclonedx-python-lib==11.12.0 jsonschema referencing'
debian native 'zsh zsh-common' zsh=usr/bin/zsh
debian native 'fish fish-common' fish=usr/bin/fish
