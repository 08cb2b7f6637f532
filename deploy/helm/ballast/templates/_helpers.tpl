{{/* Short enough for "-headless", and for a StatefulSet's revision label. */}}
{{- define "ballast.name" -}}
{{- contains "ballast" .Release.Name | ternary .Release.Name (printf "%s-ballast" .Release.Name) | trunc 52 | trimSuffix "-" -}}
{{- end -}}

{{- define "ballast.selector" -}}
app.kubernetes.io/name: ballast
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{/* A resource's metadata. Takes the chart's context, a suffix for the name, and more labels. */}}
{{- define "ballast.metadata" -}}
{{- $ := index . 0 -}}
metadata:
  name: {{ include "ballast.name" $ }}{{ index . 1 }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "ballast.selector" $ | nindent 4 }}
    app.kubernetes.io/version: {{ $.Chart.AppVersion | quote }}
    app.kubernetes.io/managed-by: {{ $.Release.Service }}
    {{- with index . 2 }}{{ toYaml . | nindent 4 }}{{ end }}
{{- end -}}

{{- define "ballast.args" -}}
{{- if and .models.preload (not .models.volume) }}{{ fail "models.preload needs models.volume" }}{{ end -}}
{{- if and .tls.mutual (not .tls.secretName) }}{{ fail "tls.mutual needs tls.secretName" }}{{ end -}}
{{- if .nodeLocal.enabled -}}
{{- if .tls.secretName }}{{ fail "nodeLocal takes no tls: with TLS, no memory is shared" }}{{ end -}}
{{- if .store.enabled }}{{ fail "nodeLocal takes no store: use models.preload" }}{{ end -}}
{{- if .autoscaling.enabled }}{{ fail "nodeLocal takes no autoscaling: it has a pod on each node" }}{{ end -}}
- --listen=unix:/socket/ballast.sock
{{- else -}}
- --listen=[::]:50051
{{- end }}
- --metrics_listen=[::]:9051
- --devices={{ if .gpus }}cuda{{ else }}cpu{{ end }}
- --drain_timeout={{ int .drainSeconds }}s
{{- with .memoryBudget }}
- {{ printf "--memory_budget=%s" . | quote }}
{{- end }}
{{- if .models.volume }}
- --weights_root=/models
{{- end }}
{{- range .models.preload }}
- {{ printf "--preload=%s" . | quote }}
{{- end }}
{{- if .store.enabled }}
- --store_dir=/store/ballast
- --store_limit_bytes={{ div (mul .store.sizeGi 1024 9) 10 }}MiB
{{- end }}
{{- if .tls.secretName }}
- --tls_cert=/secrets/tls/tls.crt
- --tls_key=/secrets/tls/tls.key
{{- end }}
{{- if .tls.mutual }}
- --tls_client_ca=/secrets/tls/ca.crt
{{- end }}
{{- if .tokens.secretName }}
- --token_file=/secrets/tokens/tokens
{{- end }}
{{- range .extraArgs }}
- {{ quote . }}
{{- end }}
{{- end -}}
