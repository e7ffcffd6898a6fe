# Each file in mk/ adds its own targets, and may extend these:
#   TOOL_GROUPS    the groups in scripts/tools.d that `make test` needs
#   TEST_PREREQS   the targets to make before the tests run
#   soak::         one more long-running test
TOOL_GROUPS := base lint
TEST_PREREQS :=

.DEFAULT_GOAL := build
-include mk/*.mk

.PHONY: build tools test lint soak

build:
	cargo build --locked --release

tools:
	@scripts/tools.sh $(sort $(TOOL_GROUPS))

# The tests mostly wait for etcd, so more of them run at once than there are cores.
test: tools $(TEST_PREREQS)
	RUST_TEST_THREADS=$${RUST_TEST_THREADS:-4} cargo test --locked --no-fail-fast

# Clippy type-checks every target, so it stands in for `cargo check` with all features.
lint: tools
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets --all-features -- -D warnings
	cargo check --locked
	git grep -lzE '^#(!.*\b(ba)?sh\b| shellcheck shell=)' -- ':!*.md' ':!*.rs' | xargs -0 target/tools/bin/shellcheck

soak:: tools
