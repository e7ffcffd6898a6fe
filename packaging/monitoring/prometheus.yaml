# Merge this into Prometheus's configuration. Each master needs `sourcepin install --admin 0.0.0.0:2391`.
rule_files:
  - alerts.yaml

scrape_configs:
  # The alerts look for this job name.
  - job_name: sourcepin
    # Each master's own address, and not the VIP. A fixed list also works while the API server is down.
    static_configs:
      - targets:
          - 192.168.9.150:2391
          - 192.168.9.151:2391
          - 192.168.9.152:2391
