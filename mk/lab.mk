TOOL_GROUPS += cfssl kube

.PHONY: demo test-apiserver

demo:
	@scripts/tools.sh base
	@cargo test --locked --test demo

# The API server takes a while to start, so this is not part of `make test`.
test-apiserver:
	@scripts/tools.sh base kube
	cargo test --locked --test tls -- --ignored api_server
