# docs/kubernetes.md is the guide. examples/ has values for common setups.

# The model. Routers and both pools get these same settings, and no pool can override them.
model: ""  # A Hub id, or a folder under /weights.
revision: ""  # A commit on the Hub. With a branch, pods that start later may get other weights.
loadFormat: auto
dtype: auto
quantization: ""  # fp8 or int4 quantizes a 16-bit model as it loads. A quantized one needs neither.
kvCacheDtype: auto  # fp8 halves the KV pages.
maxModelLen: 0  # 0 is the model's own limit.
hfOverrides: {}  # Changes to the model's config.json, such as YaRN.
servedModelNames: []
# What a request gets where it says nothing, as the flags of the same names.
generationConfig: auto
overrideGenerationConfig: {}
defaultChatTemplateKwargs: {}
routerFlags: {}  # More of the routers' flags, for this model alone: {tool-call-parser: hermes}
speculation: true  # false never drafts.
speculativeConfig: {}  # Such as {method: ngram, num_speculative_tokens: 4}. Default: MTP, on a GPU.
lora:
  enabled: false  # Keep room for adapters that are loaded while serving. `modules` implies it.
  modules: {}  # NAME: a folder that every worker has, or a Hub id.
  maxLoras: 0  # In one batch. Here and below, 0 is the flag's default.
  maxRank: 0

# More models behind the same routers, beside `model` or in its place. Each entry has pools of its
# own. It takes all the values above, and inherits none of them. Its `worker`, `prefill`, `decode`,
# `slo.ttftSeconds` and `slo.tpotSeconds` override those below.
models: []
# - name: small  # Ends its Deployments' names. Clients ask for it, unless it has servedModelNames.
#   model: Qwen/Qwen3-0.6B
#   decode: {replicas: 1}

image:
  repository: ""
  tag: ""  # Default: the chart's appVersion.
  digest: ""  # sha256:... It replaces the tag.
  pullPolicy: IfNotPresent
  pullSecrets: []  # Names of Secrets.

# For the planner, the alerts and `helm test`.
slo:
  ttftSeconds: 2
  tpotSeconds: 0.05
  percentile: 99

# Each is the name of a Secret that you make.
secrets:
  apiKeys: ""  # Key `api-keys`, separated by spaces. Without it or the next, clients need no key.
  # Key `keys.yaml`: the tenants, as in docs/tenants.md. Without `apiKeys`, `helm test` also needs
  # the key `test-key`, which is one of theirs.
  keysFile: ""
  hubToken: ""  # Key `token`.
  # Keys `fleet-token`, `admin-key` and `redis-password`. By default the chart makes them once and
  # keeps them. Name your own where manifests are rendered without the cluster, as by Argo CD.
  fleet: ""

weights:
  # Any volume source, mounted at /weights, which is also HF_HOME. Default: an emptyDir per pod.
  volume: {}
  subPath: ""  # Mount only this folder of it.
  offline: false  # Mount it read-only, and never ask the Hub.
  download: false  # Fill it with one Job before each install and upgrade. Implies `offline`.

kernelCache:
  # Any volume source, mounted at /cache in workers. Default: an emptyDir, which outlasts a
  # container but not its pod. User 10001 must be able to write to it.
  volume: {}

# How long a terminating router or worker may go on with its streams. Make it longer than your
# longest reply: a router's streams cannot move, nor those of a revision's last decode worker.
drainSeconds: 600
logs:
  level: info
  format: json
otlpTracesEndpoint: ""  # http://COLLECTOR:4318/v1/traces or grpc://COLLECTOR:4317
serviceAccountName: ""  # For routers and workers, if a volume needs one. No token is mounted.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault

fullnameOverride: ""  # What every object's name begins with. Default: RELEASE-baton.
commonLabels: {}  # On every object and every pod.
commonAnnotations: {}  # On every object.

# Hooks. Here they reach every pod. `router`, `worker`, `planner`, `redis` and `test` each take them
# too: their maps merge into these, their lists are added, and the last two replace these.
podLabels: {}
podAnnotations: {}
env: {}  # NAME: VALUE, or NAME: {valueFrom: ...}
envFrom: []
extraVolumes: []
extraVolumeMounts: []
initContainers: []  # Those of routers and workers can mount the volume `weights`.
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
# By default the routers, and each pool, spread over nodes where they can. [] turns that off. A
# constraint needs only its topologyKey: it is then a preference, and counts the component's own pods.
# topologySpreadConstraints: [{topologyKey: kubernetes.io/hostname}]

router:
  replicas: 2
  # How long a terminating router goes on listening, while the ingress learns that it is leaving.
  lingerSeconds: 10
  args: []
  resources:
    requests: {cpu: "1", memory: 1Gi}
  # Routers read only a model's config, tokenizer and template. With a `volume` here they leave the
  # workers' alone. For a Hub id, {emptyDir: {}} is enough: each router downloads those few files.
  weights:
    volume: {}
    subPath: ""
    offline: false

# What both pools have in common. `prefill` and `decode` can each override any of it.
worker:
  gpu: true  # false runs on the CPU.
  gpuResource: nvidia.com/gpu
  # The GPUs, all on one node, that each worker splits the model over. The pools may differ.
  tensorParallelSize: 1
  rankShares: []  # How much each of those takes, such as [2, 1, 1]. Empty is equal shares.
  # false stops an old worker before its successor starts, so that a rollout needs no spare GPU.
  # true starts the successor first.
  surge: false
  requireRdma: false
  nixlBackend: UCX  # or LIBFABRIC, for EFA. Both pools need the same.
  startupSeconds: 1800  # To download, load and compile.
  stallSeconds: 60  # A step that takes longer fails the liveness probe.
  sharedMemory: 2Gi  # /dev/shm, which UCX and NCCL use. What they fill counts as the pod's memory.
  # Host memory for each worker's prefix cache. It is added to the memory in `resources`. With 0, a
  # GPU worker takes up to half of what its memory limit leaves, and without a limit nothing.
  hostCacheGiB: 0
  diskCache:
    # Any volume source that user 10001 can write to, such as a hostPath on a local SSD. Prefixes
    # there outlast pods. It needs hostCacheGiB, and it holds users' prompts.
    volume: {}
    sizeGiB: 100  # For all the workers that share the volume.
  capabilities: []
  args: []
  resources:
    requests: {cpu: "4", memory: 16Gi}
  runtimeClassName: ""
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

# With the planner, `replicas` is the least that a pool has, and `maxReplicas` the most.
prefill:
  replicas: 1  # With 0, decode workers prefill for themselves.
  maxReplicas: 4
decode:
  replicas: 2  # Two, so that one can take the other's streams.
  maxReplicas: 4

planner:
  enabled: false
  intervalSeconds: 10
  windowSeconds: 60
  scaleDownSeconds: 300
  resources:
    requests: {cpu: 50m, memory: 256Mi}

# The replies of /v1/responses, with their prompts, are kept in Redis: see docs/responses.md.
responses:
  store: true
  ttlSeconds: 86400
  maxMebibytes: 256  # Keep Redis's memory request above this.

redis:
  image: redis:7.4-alpine
  resources:
    requests: {cpu: 50m, memory: 384Mi}
  external:
    # A Secret whose key `url` is redis://... or rediss://USER:PASSWORD@HOST:PORT/DB. With it, the
    # chart runs no Redis. Give each release a database of its own.
    urlSecret: ""
    caSecret: ""  # Key `ca.crt`, for a private authority. The URL must then have no query.

service:
  type: ClusterIP
  port: 8000
  annotations: {}

# The Gateway API. With it, turn `ingress` off.
httpRoute:
  enabled: false
  parentRefs: []  # Such as [{name: GATEWAY, namespace: NAMESPACE}].
  hostnames: []
  annotations: {}

ingress:
  enabled: true
  className: ""
  host: ""
  tlsSecret: ""
  # ingress-nginx would buffer and cut streams without these. Other controllers ignore them.
  annotations:
    nginx.ingress.kubernetes.io/proxy-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-read-timeout: "3600"
    nginx.ingress.kubernetes.io/proxy-send-timeout: "3600"
    nginx.ingress.kubernetes.io/proxy-body-size: 32m

networkPolicy:
  enabled: true
  clients: []  # Peers that may reach routers, your ingress and Prometheus among them. Default: all.
  scrapers: []  # Peers that may reach workers' metrics. Default: all.

monitoring:
  podMonitor: false  # This and `alerts` need the Prometheus Operator.
  alerts: false
  dashboards: false  # A ConfigMap for Grafana's sidecar.
  labels: {}  # For the PodMonitor and the rules, so that your Prometheus selects them.
  dashboardLabels:
    grafana_dashboard: "1"
  scrapeSeconds: 15
  runbookUrl: docs/runbook.md  # Where your team can open that page.
  slowHandoffSeconds: 0.5

# `helm test`.
test:
  requests: 32
  concurrency: 4
  promptTokens: 512
  replyTokens: 64
  transferTokens: 4096
  minGigabytesPerSecond: 0.1
