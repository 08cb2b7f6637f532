# Ballast, Prometheus and Grafana on one machine, reachable from that machine alone:
#   MODELS=/path/to/models docker compose -f deploy/compose/compose.yaml up --build
# Without a GPU, add -f deploy/compose/cpu.yaml.
name: ballast

services:
  ballast:
    build: ../..
    command: [--devices=cuda, --weights_root=/models, --store_dir=/store]
    ports: ["127.0.0.1:50051:50051", "127.0.0.1:9051:9051"]
    volumes:
      - ${MODELS:?give the absolute path of the folder with your models}:/models:ro
      - store:/store
    read_only: true
    cap_drop: [ALL]
    restart: on-failure
    stop_grace_period: 30s
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../helm/ballast/files/alerts.yaml:/etc/prometheus/alerts.yaml:ro

  grafana:
    image: grafana/grafana:12.1.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/ballast.json
    volumes:
      - ./datasource.yaml:/etc/grafana/provisioning/datasources/prometheus.yaml:ro
      - ../helm/ballast/files/dashboard.json:/etc/grafana/ballast.json:ro

volumes:
  store:
