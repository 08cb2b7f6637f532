{{- if and .Values.disruptionBudget.enabled (not .Values.nodeLocal.enabled) }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "ballast.metadata" (list . "" dict) }}
spec:
  maxUnavailable: {{ toJson .Values.disruptionBudget.maxUnavailable }}
  selector:
    matchLabels: {{- include "ballast.selector" . | nindent 6 }}
{{- end }}
{{- if .Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "ballast.metadata" (list . "" dict) }}
spec:
  podSelector:
    matchLabels: {{- include "ballast.selector" . | nindent 6 }}
  # The server opens no connections, so no egress is allowed.
  policyTypes: [Ingress, Egress]
  ingress:
    {{- if not .Values.nodeLocal.enabled }}
    - from: {{ toJson .Values.networkPolicy.clients }}
      ports: [{port: grpc}]
    {{- end }}
    - from: {{ toJson .Values.networkPolicy.scrapers }}
      ports: [{port: metrics}]
{{- end }}
