# Tests in virtual machines. They need root, and take too long for `make test`.

BOOT_TESTS := cargo test --locked --test boot -- --test-threads 1
ARM64_TOOLS := $(CURDIR)/target/tools/pkg/aarch64-conda-linux-gnu-gcc/bin

.PHONY: test-boot test-arm64 boot-tools arm64-binary

test-boot: test-dist target/boot/amd64/disk.img
	$(BOOT_TESTS)

test-arm64: arm64-binary target/boot/arm64/disk.img
	$(BOOT_TESTS) --ignored

boot-tools:
	@scripts/tools.sh base kube ship boot

target/boot/%/disk.img: tests/boot/image.sh tests/boot/guest/init.sh | boot-tools
	tests/boot/image.sh $* $(@D)

# See scripts/tools.d/arm64.sh for why this compiler is older than Cargo.toml asks.
arm64-binary:
	@scripts/tools.sh arm64
	PATH=$(ARM64_TOOLS):$$PATH TARGET=aarch64-unknown-linux-gnu \
	CC_aarch64_unknown_linux_gnu=aarch64-conda-linux-gnu-gcc \
	CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-conda-linux-gnu-gcc \
	scripts/static.sh build --ignore-rust-version --target-dir target/arm64
