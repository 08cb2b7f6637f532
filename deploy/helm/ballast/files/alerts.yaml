groups:
  - name: ballast
    rules:
      - alert: BallastDown
        expr: up == 0 and on (job, instance) last_over_time(ballast_build_info[1h])
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer. After a fatal GPU error, its log says which."

      - alert: BallastNotReady
        expr: ballast_ready == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has been preloading for half an hour."

      - alert: BallastInternalErrors
        expr: sum by (instance) (rate(ballast_requests_total{code=~"INTERNAL|UNKNOWN"}[5m])) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} fails requests by its own fault. Read its log."

      - alert: BallastRefusingRequests
        expr: |
          sum by (instance) (rate(ballast_requests_total{code="RESOURCE_EXHAUSTED"}[5m]))
            / sum by (instance) (rate(ballast_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refuses over 1% of requests, for want of memory or at a limit."

      - alert: BallastThrashing
        expr: rate(ballast_cache_misses_total[5m]) > 1 and rate(ballast_cache_evictions_total[5m]) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The weights in use on {{ $labels.instance }} {{ $labels.device }} do not fit its budget."

      - alert: BallastQueueing
        expr: |
          histogram_quantile(0.9, sum by (instance, le)
            (rate(ballast_request_duration_seconds_bucket{phase="queue"}[5m]))) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A tenth of requests wait over 250 ms on {{ $labels.instance }}. Add replicas."
