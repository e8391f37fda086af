# One node with three GPUs or more. NOT RUN on a GPU: the test cluster has none.
# For a single GPU, add: --set prefill.replicas=0,decode.replicas=1
#
# Each pod sees only its own GPU, so expect handoffs to pass through host memory and TCP, not
# NVLink. `helm test` measures them.
model: Qwen/Qwen3.5-4B
maxModelLen: 32768
# Make the two claims first. ReadWriteOnce is enough while all workers are on one node: if several
# nodes have GPUs, name one in worker.nodeSelector.
weights:
  volume:
    persistentVolumeClaim: {claimName: baton-weights}
  download: true
kernelCache:
  volume:
    persistentVolumeClaim: {claimName: baton-kernels}
# Routers run on any node. They take the tokenizer from the Hub, so set `revision` to a commit.
router:
  weights:
    volume: {emptyDir: {}}
worker:
  topologySpreadConstraints: []
prefill:
  replicas: 1
decode:
  replicas: 2
