image: {repository: registry.example/ballast, tag: "1", pullSecrets: [pull]}
gpus: 2
memoryBudget: 10%
extraArgs: [--max_batch_tokens=1024]
runtimeClassName: nvidia
nodeSelector: {pool: gpu}
podAnnotations: {team: search}
models:
  volume: {persistentVolumeClaim: {claimName: models, readOnly: true}}
  preload: [m/=model.gguf]
store: {enabled: true, sizeGi: 1, storageClassName: fast}
tls: {secretName: certificate, mutual: true}
tokens: {secretName: tokens}
preStopSeconds: 0
disruptionBudget: {maxUnavailable: 50%}
networkPolicy: {enabled: true}
serviceMonitor: {enabled: true, labels: {release: prometheus}}
prometheusRule: {enabled: true}
dashboard: {enabled: true}
autoscaling: {enabled: true}
