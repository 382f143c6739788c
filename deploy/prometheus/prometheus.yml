global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # The alerts and the dashboard expect this name.
  - job_name: numaserve
    # For usage by key, a key with admin = true:
    # authorization: {credentials_file: /etc/prometheus/numaserve.key}
    static_configs:
      - targets: ["127.0.0.1:8080"]
