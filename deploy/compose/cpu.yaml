# Turns compose.yaml into a deployment without a GPU.
services:
  ballast:
    build:
      args: {VARIANT: cpu}
    command: [--devices=cpu, --weights_root=/models, --store_dir=/store]
    deploy: !reset {}
