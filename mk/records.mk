.PHONY: bench-records

# What watching etcd's sockets costs: see docs/observability.md. It takes about 100 s, on an idle
# machine. SOURCEPIN names the binary to measure, and BENCH_SECONDS shortens the run.
bench-records: $(if $(SOURCEPIN),,static)
	@scripts/tools.sh base
	LAB_SOURCEPIN=$(abspath $(or $(SOURCEPIN),$(STATIC))) \
		cargo test --locked --quiet --test records cost:: -- --ignored --nocapture
