{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
{{ include "ballast.metadata" (list . "" .Values.serviceMonitor.labels) }}
spec:
  selector:
    matchLabels: {{- include "ballast.selector" . | nindent 6 }}
  endpoints:
    - {port: metrics, interval: {{ quote .Values.serviceMonitor.interval }}}
{{- end }}
{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "ballast.metadata" (list . "" .Values.prometheusRule.labels) }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
{{ include "ballast.metadata" (list . "-dashboard" .Values.dashboard.labels) }}
data:
  ballast.json: | {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
