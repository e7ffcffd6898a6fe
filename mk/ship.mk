STATIC := target/$(shell uname -m)-unknown-linux-gnu/release/sourcepin

TOOL_GROUPS += ansible kube ship
TEST_PREREQS += test-dist

.PHONY: static dist dist-check

static:
	scripts/static.sh build --release

dist: static
	scripts/dist.sh $(STATIC) dist

# Runs the tests of the released files on the real ones, and compiles the release again from scratch.
dist-check: tools dist
	LAB_DIST=dist cargo test --locked --test ship -- --include-ignored --test-threads 1
