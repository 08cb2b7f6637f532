{{- $resources := deepCopy .Values.resources -}}
{{- if .Values.gpus -}}
{{- $resources = merge $resources (dict "limits" (dict "nvidia.com/gpu" (int .Values.gpus))) -}}
{{- end -}}
{{- $local := .Values.nodeLocal.enabled -}}
{{- $image := printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) -}}
# Either kind stops a pod before it starts its successor, so a rollout needs no spare GPU.
apiVersion: apps/v1
kind: {{ ternary "DaemonSet" "StatefulSet" $local }}
{{ include "ballast.metadata" (list . "" dict) }}
spec:
  {{- if not $local }}
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  serviceName: {{ include "ballast.name" . }}-headless
  podManagementPolicy: Parallel
  {{- end }}
  updateStrategy: {type: RollingUpdate}
  selector:
    matchLabels: {{- include "ballast.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "ballast.selector" . | nindent 8 }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add .Values.preStopSeconds .Values.drainSeconds 15 }}
      {{- with .Values.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      affinity: {{ toJson .Values.affinity }}
      tolerations: {{ toJson .Values.tolerations }}
      imagePullSecrets:
        {{- range .Values.image.pullSecrets }}
        - name: {{ quote . }}
        {{- end }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      {{- if $local }}
      # The kubelet makes the folder for root alone.
      initContainers:
        - name: own-folder
          image: {{ quote $image }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [chown, "65532:65532", /socket]
          securityContext:
            runAsNonRoot: false
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts: [{name: socket, mountPath: /socket}]
      {{- end }}
      containers:
        - name: ballastd
          image: {{ quote $image }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          {{- if $local }}
          # So that clients may run as any user.
          command: [sh, -c, 'umask 0 && exec ballastd "$@"', ballastd]
          {{- else }}
          command: [ballastd]
          {{- end }}
          args: {{- include "ballast.args" .Values | nindent 12 }}
          ports:
            {{- if not $local }}
            - {name: grpc, containerPort: 50051}
            {{- end }}
            - {name: metrics, containerPort: 9051}
          resources: {{ toJson $resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          # Plain HTTP, because the kubelet's gRPC probe cannot speak TLS.
          startupProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            failureThreshold: {{ div .Values.startupSeconds 2 }}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
          lifecycle:
            preStop:
              exec: {command: [sleep, "{{ .Values.preStopSeconds }}"]}
          volumeMounts:
            {{- if $local }}
            - {name: socket, mountPath: /socket}
            {{- end }}
            {{- if .Values.models.volume }}
            - {name: models, mountPath: /models, readOnly: true}
            {{- end }}
            {{- if .Values.store.enabled }}
            - {name: store, mountPath: /store}
            {{- end }}
            {{- range $name := list "tls" "tokens" }}
            {{- if (get $.Values $name).secretName }}
            - {name: {{ $name }}, mountPath: /secrets/{{ $name }}, readOnly: true}
            {{- end }}
            {{- end }}
      volumes:
        {{- if $local }}
        - name: socket
          hostPath: {path: {{ quote .Values.nodeLocal.hostPath }}, type: DirectoryOrCreate}
        {{- end }}
        {{- with .Values.models.volume }}
        - {{ merge (dict "name" "models") . | toJson }}
        {{- end }}
        {{- range $name := list "tls" "tokens" }}
        {{- with (get $.Values $name).secretName }}
        - name: {{ $name }}
          secret: {secretName: {{ quote . }}, defaultMode: 288}  # 0440
        {{- end }}
        {{- end }}
  {{- if .Values.store.enabled }}
  volumeClaimTemplates:
    - metadata: {name: store}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.store.storageClassName }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ int .Values.store.sizeGi }}Gi}
  {{- end }}
