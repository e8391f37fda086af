# A trial on any cluster with about 3 free cores and 6 GiB, with the image's cpu target.
model: HuggingFaceTB/SmolLM2-135M-Instruct
maxModelLen: 4096
drainSeconds: 120
slo:
  ttftSeconds: 20
  tpotSeconds: 1
router:
  replicas: 1
  resources:
    requests: {cpu: 250m, memory: 512Mi}
  # On a CPU, a router would mostly choose to prefill on the decode worker.
  args: [--local-prefill-tokens=0]
worker:
  gpu: false
  surge: true
  sharedMemory: 256Mi
  # By default the pools follow the node's free memory, which is not the pod's.
  args: [--kv-cache-tokens=16384, --state-slots=32]
  resources:
    requests: {cpu: "1", memory: 2Gi}
decode:
  replicas: 1
monitoring:
  slowHandoffSeconds: 5
test:
  requests: 8
  concurrency: 2
  promptTokens: 128
  replyTokens: 16
  transferTokens: 512
  minGigabytesPerSecond: 0.01
