gpus: 0
memoryBudget: 64MiB
disruptionBudget: {enabled: false}
