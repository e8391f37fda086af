# Two models and an adapter, for tenants with keys and limits of their own. NOT RUN on a GPU.
#
#   kubectl create secret generic baton-tenants --from-file=keys.yaml --from-literal=test-key="$KEY"
models:
  - name: coder
    model: Qwen/Qwen3.5-9B
    maxModelLen: 131072
    lora:
      modules:
        coder-sql: /adapters/sql
    worker:
      extraVolumes:
        - {name: adapters, persistentVolumeClaim: {claimName: adapters, readOnly: true}}
      extraVolumeMounts:
        - {name: adapters, mountPath: /adapters}
  - name: small
    model: Qwen/Qwen3-0.6B
    slo: {ttftSeconds: 0.5}
    prefill: {replicas: 0, maxReplicas: 0}
    decode: {maxReplicas: 2}
secrets:
  keysFile: baton-tenants
planner:
  enabled: true
