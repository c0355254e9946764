# For a run with monitor.port = 8400 on this machine:
#   prometheus --config.file deploy/monitoring/prometheus.yml --web.listen-address 127.0.0.1:9090
global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: afresh
    static_configs:
      - targets: ["127.0.0.1:8400"]
    # Where AFRESH_DASHBOARD_TOKEN is set:
    # authorization:
    #   credentials_file: /run/secrets/afresh-token
