#!/bin/bash
# Fetches the programs that the tests run into target/tools/bin. Installs nothing, starts no service
# and needs no privilege.
#
# Usage: scripts/tools.sh [GROUP]...     (default: base)
#
# A group is a file, scripts/tools.d/GROUP.sh, of calls to `debian`, `debian_files`, `system`,
# `conda` and `pypi` below.
set -euo pipefail

repo=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
mkdir -p "$repo/target/tools/bin"
tools=$(cd "$repo/target/tools" && pwd -P)
# shellcheck source=/dev/null
native=$(. /etc/os-release && echo "${VERSION_CODENAME:-}")

main() {
    check_machine
    exec 9>"$tools/lock"
    flock 9
    local group
    for group in "${@:-base}"; do
        [[ -f $repo/scripts/tools.d/$group.sh ]] || die "no group '$group' in scripts/tools.d"
        # shellcheck source=/dev/null
        . "$repo/scripts/tools.d/$group.sh"
    done
}

# debian RELEASE 'PACKAGE...' NAME=PATH...
# Unpacks packages of a Debian release (`native` is this machine's) and publishes each PATH as NAME.
debian() {
    local release=${1/#native/$native} packages recipe="debian $*" root entry
    read -ra packages <<<"$2"
    shift 2
    root=pkg/${1%%=*}
    is_current "$root" "$recipe" "$@" && return
    echo "fetching ${packages[*]} ($release)" >&2
    rm -rf "${tools:?}/$root"
    apt_prepare "$release"
    unpack "$release" "$root" "${packages[@]}"
    for entry; do
        if lacks_libraries "$tools/$root/${entry#*=}" || lacks_libraries "$tools/$root/${entry#*=usr/}"; then
            unpack_libraries "$release" "$root" "${packages[@]}"
            break
        fi
    done
    for entry; do
        publish "${entry%%=*}" "$root" "${entry#*=}"
    done
    echo "$recipe" >"$tools/$root/.recipe"
}

# debian_files NAME RELEASE PACKAGE...
# Only unpacks packages, into pkg/NAME. A PACKAGE may be an apt pattern.
debian_files() {
    local root=pkg/$1 release=${2/#native/$native} recipe="debian_files $*"
    shift 2
    is_current "$root" "$recipe" && return
    echo "fetching $* ($release)" >&2
    rm -rf "${tools:?}/$root"
    apt_prepare "$release"
    unpack "$release" "$root" "$@"
    echo "$recipe" >"$tools/$root/.recipe"
}

# system PACKAGE NAME=PATH...
# Uses the machine's own programs where it has them all, and else its release's package.
system() {
    local package=$1 entry found
    shift
    for entry; do
        if ! found=$(PATH=/usr/sbin:/usr/bin:/sbin:/bin command -v "${entry%%=*}"); then
            debian native "$package" "$@"
            return
        fi
        [[ $tools/bin/${entry%%=*} -ef $found ]] || ln -sfn "$found" "$tools/bin/${entry%%=*}"
    done
}

# conda 'SPEC...' NAME...
# Makes an environment of conda-forge packages and publishes each of its programs NAME.
conda() {
    local specs recipe="conda $*" root name
    read -ra specs <<<"$1"
    shift
    root=pkg/$1
    is_current "$root" "$recipe" "$@" && return
    pypi py-rattler==0.30.0
    echo "fetching ${specs[*]} (conda-forge)" >&2
    rm -rf "${tools:?}/$root"
    PYTHONPATH=$tools/pkg/py-rattler "$repo/scripts/conda_install.py" "$tools/conda" "$tools/$root" "${specs[@]}"
    for name; do
        publish "$name" "$root" "bin/$name"
    done
    echo "$recipe" >"$tools/$root/.recipe"
}

# pypi 'SPEC...' [NAME]...
# Unpacks Python packages into a folder named after the first, and publishes each of their programs NAME.
pypi() {
    local specs root=pkg/${1%%[ =<>~]*} recipe name
    read -ra specs <<<"$1"
    # Compiled modules belong to one version of Python.
    recipe="pypi $* $(python3 --version)"
    shift
    is_current "$root" "$recipe" "$@" && return
    python3 -c 'import pip' 2>/dev/null || die "Python's pip is needed. Run: sudo apt-get install python3-pip"
    echo "fetching ${specs[*]} (PyPI)" >&2
    rm -rf "${tools:?}/$root"
    PIP_ROOT_USER_ACTION=ignore python3 -m pip install --quiet --only-binary :all: \
        --target "$tools/$root" "${specs[@]}" >&2
    for name; do
        write_wrapper "$name" "$root" "PYTHONPATH=\$root exec \"\$root/bin/$name\""
    done
    echo "$recipe" >"$tools/$root/.recipe"
}

check_machine() {
    local wanted have program
    wanted=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' "$repo/Cargo.toml")
    have=$(cargo --version 2>/dev/null | cut -d' ' -f2) || have=0
    printf '%s\n' "$wanted" "$have" | sort --version-sort --check=quiet ||
        die "Rust $wanted or later is needed, which is newer than Debian's." \
            "Get rustup from https://rustup.rs, then run: rustup default stable"
    command -v cc >/dev/null || die "a C compiler is needed. Run: sudo apt-get install gcc libc6-dev"
    for program in apt-get dpkg flock nsenter python3 setpriv unshare; do
        command -v "$program" >/dev/null || die "$program is missing. The tests need Debian 12 or 13."
    done
}

is_current() {
    local root=$1 recipe=$2 entry
    shift 2
    [[ -f $tools/$root/.recipe && $(<"$tools/$root/.recipe") == "$recipe" ]] || return 1
    for entry; do
        [[ -x $tools/bin/${entry%%=*} ]] || return 1
    done
}

# Gives a release an apt state of its own, on the mirror that the machine already uses. Nothing counts
# as installed there. Otherwise apt would prefer an installed security update, which this mirror lacks.
apt_prepare() {
    local release=$1 state=$tools/apt/$1 mirror
    [[ -n $(find "$state/updated" -mmin -60 2>/dev/null) ]] && return
    # shellcheck disable=SC2016 # These are apt's placeholders.
    mirror=$(apt-get indextargets --no-release-info --format '$(RELEASE) $(COMPONENT) $(REPO_URI)' |
        awk -v native="$native" '!found && ($1 == native || $1 ~ /^(old)?stable$/) && $2 == "main" { found = $3 }
            END { print found }')
    [[ -n $mirror ]] || die "apt's sources name no Debian mirror for '$native'."
    mkdir -p "$state/lists/partial" "$state/cache/archives/partial" "$state/empty"
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $release main" >"$state/sources.list"
    cat >"$state/apt.conf" <<CONF
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
#clear APT::Default-Release;
#clear Acquire::IndexTargets::deb::DEP-11;
Acquire::Languages "none";
Acquire::Retries "3";
APT::Install-Recommends "false";
APT::Sandbox::User "$(id -un)";
Debug::NoLocking "true";
CONF
    apt_get "$release" update --error-on=any
    touch "$state/updated"
}

apt_get() {
    local state=$tools/apt/$1
    shift
    apt-get -qq -c "$state/apt.conf" -o Dir::State="$state" -o Dir::State::lists="$state/lists" \
        -o Dir::State::status=/dev/null -o Dir::Etc::Preferences=/dev/null \
        -o Dir::Cache="$state/cache" -o Dir::Etc::SourceList="$state/sources.list" \
        -o Dir::Etc::SourceParts="$state/empty" -o Dir::Etc::PreferencesParts="$state/empty" "$@"
}

unpack() {
    local release=$1 root=$tools/$2 deb
    shift 2
    mkdir -p "$root/.debs"
    (cd "$root/.debs" && apt_get "$release" download "$@")
    for deb in "$root"/.debs/*.deb; do
        dpkg -x "$deb" "$root"
    done
    rm -r "$root/.debs"
}

unpack_libraries() {
    local release=$1 root=$2 plan libraries
    shift 2
    plan=$(apt_get "$release" --simulate install "$@")
    # A program of the machine's own release runs on the machine's libc.
    [[ $release != "$native" ]] || plan=$(grep -v '^Inst libc6 ' <<<"$plan")
    mapfile -t libraries < <(awk '$1 == "Inst" && $2 ~ /^z?lib/ { print $2 }' <<<"$plan")
    ((${#libraries[@]})) || die "$* needs a library that apt does not offer."
    unpack "$release" "$root" "${libraries[@]}"
}

lacks_libraries() {
    [[ $(ldd "$1" 2>&1) == *"not found"* ]]
}

# Makes bin/NAME: a relative link, or a wrapper that finds the unpacked libraries from its own path.
publish() {
    local name=$1 root=$2 path=$3 triplet libraries loader run
    # Debian 13 moved /bin and /sbin under /usr.
    [[ -e $tools/$root/$path ]] || path=${path#usr/}
    [[ -x $tools/$root/$path ]] || die "$name: its packages hold no program $3."
    if ! lacks_libraries "$tools/$root/$path"; then
        ln -sfn "../$root/$path" "$tools/bin/$name"
        return
    fi
    triplet=$(uname -m)-linux-gnu
    libraries="\$root/usr/lib/$triplet:\$root/lib/$triplet"
    run="LD_LIBRARY_PATH=\"$libraries\" exec"
    # Another release's libc works only under its own loader.
    loader=$(cd "$tools/$root" && find . -path "*/$triplet/ld-linux*" -type f -print -quit)
    [[ -z $loader ]] || run="exec \"\$root/${loader#./}\" --library-path \"$libraries\""
    write_wrapper "$name" "$root" "$run \"\$root/$path\""
}

# Makes bin/NAME a script that runs COMMAND, in which $root is the package's folder.
write_wrapper() {
    local name=$1 root=$2 command=$3
    cat >"$tools/bin/.$name" <<WRAPPER
#!/bin/sh
root=\$(dirname "\$(readlink -f "\$0")")/../$root
$command "\$@"
WRAPPER
    chmod +x "$tools/bin/.$name"
    mv "$tools/bin/.$name" "$tools/bin/$name"
}

die() {
    echo "tools.sh: $*" >&2
    exit 1
}

main "$@"
