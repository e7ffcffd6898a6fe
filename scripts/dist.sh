#!/bin/bash
# Packs a static binary for this machine's architecture into the files of a release.
#
# Usage: scripts/dist.sh BINARY DIRECTORY
set -euo pipefail
umask 022
export LC_ALL=C

repo=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
binary=$(realpath "${1:?the binary}")
out=${2:?the directory}
version=$("$binary" --version | awk 'NR == 1 { print $2 }')
arch=$(dpkg --print-architecture)
stem=sourcepin-$version-linux-$arch
export SOURCE_DATE_EPOCH=${SOURCE_DATE_EPOCH:-$(git -C "$repo" log -1 --format=%ct 2>/dev/null || echo 0)}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

main() {
    mkdir -p "$work/out" "$out"
    install -m 755 "$binary" "$work/out/$stem"
    "$repo/scripts/image.py" --name "localhost/sourcepin:$version" --arch "$arch" --user 65532:65532 \
        --net-admin --arg run --output "$work/out/$stem.oci.tar" "/sourcepin=$binary"
    "$repo/scripts/sbom.py" --target "$(uname -m)-unknown-linux-gnu" >"$work/out/$stem.cdx.json"
    extras "$work/sourcepin-$version"
    deb "$work/sourcepin-$version" "$work/deb"
    (cd "$work/out" && sha256sum -- * >"$work/SHA256SUMS")
    rm -f "$out"/sourcepin[-_.]*
    cp "$work"/out/* "$work/SHA256SUMS" "$out"
    echo "sourcepin $version for $arch is in $out"
}

# What is the same on every architecture.
extras() {
    local root=$1
    mkdir -p "$root/completions" "$root/man"
    "$binary" generate bash >"$root/completions/sourcepin.bash"
    "$binary" generate zsh >"$root/completions/_sourcepin"
    "$binary" generate fish >"$root/completions/sourcepin.fish"
    "$binary" generate man >"$root/man/sourcepin.1"
    "$binary" generate schema | tee "$work/out/sourcepin.schema.json" >"$root/sourcepin.schema.json"
    cp -r "$repo"/packaging/{*.yaml,ansible,kubeadm,monitoring,systemd/sourcepin{{,-boot,-repair}.service,-repair.path}} "$repo"/{config,LICENSE} "$root"
    rm "$root"/monitoring/*.test.yaml
    tar --create --sort=name --mtime="@$SOURCE_DATE_EPOCH" --owner=0 --group=0 --numeric-owner \
        --mode=u=rwX,go=rX --directory "$work" "${root##*/}" |
        gzip --no-name >"$work/out/sourcepin-$version-extras.tar.gz"
}

deb() {
    local extras=$1 root=$2 share=$2/usr/share size
    install -D -m 755 "$binary" "$root/usr/bin/sourcepin"
    install -D -m 644 -t "$root/lib/systemd/system" "$extras"/sourcepin*.{service,path}
    install -D -m 644 "$extras/completions/sourcepin.bash" "$share/bash-completion/completions/sourcepin"
    install -D -m 644 -t "$share/zsh/vendor-completions" "$extras/completions/_sourcepin"
    install -D -m 644 -t "$share/fish/vendor_completions.d" "$extras/completions/sourcepin.fish"
    install -D -m 644 -t "$share/man/man1" "$extras/man/sourcepin.1"
    gzip --no-name --best "$share/man/man1/sourcepin.1"
    install -D -m 644 -t "$share/sourcepin" "$extras/sourcepin.schema.json" "$repo/packaging/deb/config.yaml"
    install -D -m 644 "$repo/LICENSE" "$share/doc/sourcepin/copyright"
    size=$(find "$root" -type f -printf '%s\n' | awk '{ kib += int($1 / 1024) + 1 } END { print kib }')
    install -D -m 755 -t "$root/DEBIAN" "$repo"/packaging/deb/{postinst,prerm}
    # For dpkg, it is a tilde that puts a pre-release before its release.
    sed "s/@VERSION@/${version/-/\~}/; s/@ARCH@/$arch/; s/@SIZE@/$size/" "$repo/packaging/deb/control" \
        >"$root/DEBIAN/control"
    (cd "$root" && find lib usr -type f -print0 | sort -z | xargs -0 md5sum >DEBIAN/md5sums)
    dpkg-deb --root-owner-group -Zgzip -z6 --build "$root" "$work/out/sourcepin_${version}_$arch.deb" >/dev/null
}

main
