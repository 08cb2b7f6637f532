global:
  scrape_interval: 5s
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: ballast
    static_configs:
      - targets: ["ballast:9051"]
