# One node with three GPUs or more. NOT RUN on a GPU: the test cluster has none.
# For a single GPU, add: --set prefill.replicas=0,decode.replicas=1
#
# Each pod sees only its own GPU, so expect handoffs to pass through host memory and TCP, not
# NVLink. `helm test` measures them.
model: Qwen/Qwen3.5-4B
maxModelLen: 32768
# Make the two claims first. On one node, ReadWriteOnce is enough.
weights:
  volume:
    persistentVolumeClaim: {claimName: baton-weights}
  download: true
kernelCache:
  volume:
    persistentVolumeClaim: {claimName: baton-kernels}
prefill:
  replicas: 1
decode:
  replicas: 2
