.PHONY: test-upgrade

# Upgrades a node that the first release's own program installed. `make test` does the same from
# the files that it wrote. FIRST_RELEASE is the path of that program, built from commit ae6590a.
test-upgrade: tools test-dist
	LAB_FIRST_RELEASE=$(abspath $(FIRST_RELEASE)) cargo test --locked --test install -- --ignored first_release
