apiVersion: v2
name: ballast
description: Quantized weights resident on GPUs, for remote clients to compute with
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
