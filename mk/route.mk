.PHONY: failover-table

soak::
	cargo test --locked --test outbound failover::soak -- --ignored --nocapture
	SEEDS=0..400 cargo test --locked --test outbound property:: -- --nocapture
	SEEDS=0..1000 cargo test --locked --test outbound differential:: -- --nocapture

# The rows of the table in docs/outbound.md. The clusters mostly wait, so all six run at once.
failover-table: tools
	cargo test --locked --test outbound workarounds:: -- --ignored --nocapture --test-threads 6 > target/failover-table.log
	@sed -n 's/.*row \([0-9]|\)/\1/p' target/failover-table.log | sort | cut -c2-
