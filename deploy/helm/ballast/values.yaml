image:
  # Build the project's Dockerfile, and push it where the cluster can pull from.
  repository: ballast
  tag: ""  # By default the chart's appVersion.
  pullPolicy: IfNotPresent
  pullSecrets: []

replicas: 1

# In place of replicas, a server on each node that nodeSelector picks. It listens only on the socket
# ballast.sock in this folder of the node, and shares memory with the pods that mount the folder.
nodeLocal:
  enabled: false
  hostPath: /run/ballast

# GPUs for each pod. With 0, it computes on the CPU.
gpus: 1
# For each device, such as 40GiB or 90%. Empty: the server's default.
memoryBudget: ""
# More flags for ballastd, such as --max_batch_tokens=1024.
extraArgs: []

# Host memory holds tensors in flight, gRPC's buffers and swapped KV pages. Keep the limit above twice
# --max_inflight_bytes (8 GiB) plus --max_swap_bytes (a quarter of the limit), and with nodeLocal
# --max_shared_bytes (2 GiB).
resources:
  requests: {cpu: "2", memory: 4Gi}
  limits: {memory: 28Gi}
runtimeClassName: ""  # "nvidia" where that is not the nodes' default runtime.
nodeSelector: {}
affinity: {}
tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
podAnnotations: {}

models:
  # Any volume source, mounted read-only as the weights root. For example:
  #   persistentVolumeClaim: {claimName: models, readOnly: true}
  volume: {}
  # Files in it to load before a pod is ready, each PATH or PREFIX=PATH.
  preload: []

# A volume for each replica, in which uploads, loads and pins outlive the pod.
store:
  enabled: false
  sizeGi: 100
  storageClassName: ""

tls:
  # A Secret with tls.crt and tls.key. A renewed one is picked up without a restart.
  secretName: ""
  # Require client certificates from the CAs in that Secret's ca.crt.
  mutual: false

tokens:
  # A Secret whose key "tokens" has lines of `compute TOKEN` or `manage TOKEN`.
  secretName: ""

# How long a pod may take to preload.
startupSeconds: 1800
# A terminating pod serves on for this long, while it is taken out of DNS and Services...
preStopSeconds: 10
# ...and then gives open calls this long to finish.
drainSeconds: 20

disruptionBudget:
  enabled: true
  maxUnavailable: 1

networkPolicy:
  enabled: false
  # NetworkPolicy peers that may call it, and that may scrape it. No one else may.
  clients: [{podSelector: {}}]
  scrapers: [{namespaceSelector: {}}]

# The first two need the Prometheus Operator; the dashboard, Grafana's sidecar.
serviceMonitor: {enabled: false, interval: 15s, labels: {}}
prometheusRule: {enabled: false, labels: {}}
dashboard: {enabled: false, labels: {grafana_dashboard: "1"}}

# Needs an adapter that serves ballast_queue_depth as a pod metric: see docs/deployment.md.
autoscaling:
  enabled: false
  minReplicas: 1
  maxReplicas: 4
  queueDepth: 32  # Waiting requests for each pod, on average.
