# For `promtool test rules`. Instance "sick" has every trouble, and "well" is just short of each.
rule_files: [../../../deploy/helm/ballast/files/alerts.yaml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="b", instance="gone"}', values: "1 1 0x40"}
      - {series: 'ballast_build_info{job="b", instance="gone"}', values: "1 1 stale"}
      - {series: 'up{job="other", instance="not ballast"}', values: "0x40"}
      - {series: 'ballast_ready{instance="sick"}', values: "0x40"}
      - {series: 'ballast_ready{instance="well"}', values: "0x20 1x20"}
      - {series: 'ballast_requests_total{instance="sick", code="OK"}', values: "0+1000x40"}
      - {series: 'ballast_requests_total{instance="sick", code="INTERNAL"}', values: "0+1x40"}
      - {series: 'ballast_requests_total{instance="sick", code="RESOURCE_EXHAUSTED"}', values: "0+20x40"}
      - {series: 'ballast_requests_total{instance="well", code="OK"}', values: "0+1000x40"}
      - {series: 'ballast_requests_total{instance="well", code="INTERNAL"}', values: "3x40"}
      - {series: 'ballast_requests_total{instance="well", code="RESOURCE_EXHAUSTED"}', values: "0+5x40"}
      - {series: 'ballast_cache_misses_total{instance="sick", device="cuda:0"}', values: "0+100x40"}
      - {series: 'ballast_cache_evictions_total{instance="sick", device="cuda:0"}', values: "0+100x40"}
      - {series: 'ballast_cache_misses_total{instance="well", device="cuda:0"}', values: "0+100x40"}
      - {series: 'ballast_cache_evictions_total{instance="well", device="cuda:0"}', values: "0x40"}
      - {series: 'ballast_request_duration_seconds_bucket{instance="sick", phase="queue", le="0.25"}', values: "0+80x40"}
      - {series: 'ballast_request_duration_seconds_bucket{instance="sick", phase="queue", le="1"}', values: "0+100x40"}
      - {series: 'ballast_request_duration_seconds_bucket{instance="sick", phase="queue", le="+Inf"}', values: "0+100x40"}
      - {series: 'ballast_request_duration_seconds_bucket{instance="well", phase="queue", le="0.25"}', values: "0+95x40"}
      - {series: 'ballast_request_duration_seconds_bucket{instance="well", phase="queue", le="+Inf"}', values: "0+100x40"}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 35m
        exp_samples:
          - {labels: '{alertname="BallastDown", instance="gone"}', value: 1}
          - {labels: '{alertname="BallastNotReady", instance="sick"}', value: 1}
          - {labels: '{alertname="BallastInternalErrors", instance="sick"}', value: 1}
          - {labels: '{alertname="BallastRefusingRequests", instance="sick"}', value: 1}
          - {labels: '{alertname="BallastThrashing", instance="sick"}', value: 1}
          - {labels: '{alertname="BallastQueueing", instance="sick"}', value: 1}
