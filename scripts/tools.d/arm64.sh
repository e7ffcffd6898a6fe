# shellcheck shell=bash
# What `make test-arm64` needs, beside the group `boot`.
# conda-forge has no later Rust standard library for arm64, and one works only with its own compiler.
conda 'rust=1.94 rust-std-aarch64-unknown-linux-gnu=1.94 gcc_impl_linux-aarch64' aarch64-conda-linux-gnu-gcc
debian bookworm 'qemu-system-arm qemu-system-common qemu-system-data' qemu-system-aarch64=usr/bin/qemu-system-aarch64
