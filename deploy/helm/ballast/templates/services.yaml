# One address for each ready pod, for clients that spread their calls themselves.
apiVersion: v1
kind: Service
{{ include "ballast.metadata" (list . "-headless" dict) }}
spec:
  clusterIP: None
  selector: {{- include "ballast.selector" . | nindent 4 }}
  ports:
    {{- if not .Values.nodeLocal.enabled }}
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: grpc}
    {{- end }}
    - {name: metrics, port: 9051, targetPort: metrics}
{{- if not .Values.nodeLocal.enabled }}
---
# One address for them all. A connection stays with one pod.
apiVersion: v1
kind: Service
{{ include "ballast.metadata" (list . "" dict) }}
spec:
  selector: {{- include "ballast.selector" . | nindent 4 }}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: grpc}
{{- end }}
