{{/* Takes (list QUANTITY GIB), and gives their sum as a quantity. */}}
{{- define "baton.plusGiB" -}}
{{- $given := kindIs "string" (first .) | ternary (first .) (toJson (first .)) }}
{{- $number := regexFind "^[0-9.]+" $given }}
{{- $units := dict "" 1 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 }}
{{- $unit := get $units (trimPrefix $number $given) }}
{{- if not (and $number $unit) }}
{{- fail (printf "hostCacheGiB cannot be added to the memory %s: write that like 16Gi." $given) }}
{{- end }}
{{- printf "%dMi" (add (divf (mulf $number $unit) 1048576 | ceil | int64) (mul (last .) 1024)) }}
{{- end }}

{{- define "baton.workerPod" -}}
{{- $model := index . 1 }}
{{- $pool := index . 2 }}
{{- $role := $pool.role }}
{{- $ := first . }}
{{- $resources := deepCopy ($pool.resources | default dict) }}
{{- $degree := int $pool.tensorParallelSize }}
{{- if regexMatch "(^| )(--tensor[-_]p|--?tp([= ]|$))" (join " " $pool.args) }}
{{- fail (printf "Set %s.tensorParallelSize, which also asks for the GPUs, and not the flag in args." $role) }}
{{- end }}
{{- if and $pool.rankShares (ne (len $pool.rankShares) $degree) }}
{{- fail (printf "The %s pool has %d rankShares, but its tensorParallelSize is %d. Give one share for each rank." $pool.component (len $pool.rankShares) $degree) }}
{{- end }}
{{- if $pool.gpu }}
{{- range $kind := list "requests" "limits" }}
{{- $asked := dig $kind $pool.gpuResource $degree $resources }}
{{- if ne (int $asked) $degree }}
{{- fail (printf "The %s pool's resources.%s has %v of %s, but its tensorParallelSize is %d. Leave the GPUs out of resources." $pool.component $kind $asked $pool.gpuResource $degree) }}
{{- end }}
{{- end }}
{{- $resources = merge $resources (dict "limits" (dict $pool.gpuResource $degree)) }}
{{- end }}
{{- $disk := $pool.diskCache | default dict }}
{{- if $pool.hostCacheGiB }}
{{- range $amounts := pick $resources "requests" "limits" }}
{{- with $amounts.memory }}
{{- $_ := set $amounts "memory" (include "baton.plusGiB" (list . $pool.hostCacheGiB)) }}
{{- end }}
{{- end }}
{{- else if $disk.volume }}
{{- fail (printf "The %s pool's diskCache works through host memory: set hostCacheGiB." $pool.component) }}
{{- end }}
{{- with $pool.runtimeClassName }}
runtimeClassName: {{ quote . }}
{{- end }}
{{ include "baton.identity" $ }}
terminationGracePeriodSeconds: {{ add $.Values.drainSeconds 10 }}
containers:
  - name: worker
    {{- include "baton.image" $ | nindent 4 }}
    {{- include "baton.confined" $pool.capabilities | nindent 4 }}
    command: [baton]
    args:
      - {{ $role }}
      {{- include "baton.modelArgs" $model | nindent 6 }}
      {{- include "baton.flags" $model.workerFlags | indent 6 }}
      {{- include "baton.logArgs" $ | nindent 6 }}
      - --device={{ $pool.gpu | ternary "cuda" "cpu" }}
      - --tensor-parallel-size={{ $degree }}
      {{- with $pool.rankShares }}
      - --rank-shares={{ join "," . }}
      {{- end }}
      - --host=0.0.0.0
      - --advertise-host=$(POD_IP)
      - --port=7000
      - --http-port=8000
      - --drain-timeout={{ int64 $.Values.drainSeconds }}
      - --stall-timeout={{ int64 $pool.stallSeconds }}
      {{- if eq (toString $pool.nixlBackend) "LIBFABRIC" }}
      - --nixl-backend=LIBFABRIC
      {{- end }}
      {{- if $pool.requireRdma }}
      - --require-rdma
      {{- end }}
      {{- with $pool.hostCacheGiB }}
      - --kv-offloading-size={{ int64 . }}
      {{- end }}
      {{- if $disk.volume }}
      - --disk-cache-dir=/prefixes
      - --disk-cache-size={{ int64 ($disk.sizeGiB | default 100) }}
      {{- end }}
      {{- range $pool.args }}
      - {{ quote . }}
      {{- end }}
    env:
      - name: POD_IP
        valueFrom:
          fieldRef: {fieldPath: status.podIP}
      # torch would start a thread for each of the node's cores.
      - name: OMP_NUM_THREADS
        valueFrom:
          resourceFieldRef: {resource: requests.cpu}
      {{- include "baton.fleetEnv" $ | nindent 6 }}
      {{- include "baton.weightsEnv" (list $ $.Values.weights) | nindent 6 }}
    ports:
      - {name: fleet, containerPort: 7000}
      - {name: http, containerPort: 8000}
    startupProbe:
      httpGet: {path: /ready, port: http}
      periodSeconds: 2
      timeoutSeconds: 2
      failureThreshold: {{ div $pool.startupSeconds 2 }}
    readinessProbe:
      httpGet: {path: /ready, port: http}
      periodSeconds: 5
      timeoutSeconds: 5
    livenessProbe:
      httpGet: {path: /health, port: http}
      periodSeconds: 5
      timeoutSeconds: 5
      failureThreshold: 3
      # A frozen engine cannot drain, and the routers have already resumed its streams.
      terminationGracePeriodSeconds: 1
    resources: {{ toJson $resources }}
    volumeMounts:
      {{- include "baton.fleetMounts" $ | nindent 6 }}
      {{- include "baton.weightsMount" $.Values.weights | nindent 6 }}
      - {name: shm, mountPath: /dev/shm}
      {{- if $disk.volume }}
      - {name: prefixes, mountPath: /prefixes}
      {{- end }}
volumes:
  {{- include "baton.fleetVolumes" $ | nindent 2 }}
  {{- include "baton.volume" (list "weights" $.Values.weights.volume) | nindent 2 }}
  {{- include "baton.volume" (list "cache" $.Values.kernelCache.volume) | nindent 2 }}
  {{- with $disk.volume }}
  {{- include "baton.volume" (list "prefixes" .) | nindent 2 }}
  {{- end }}
  - {name: shm, emptyDir: {medium: Memory, sizeLimit: {{ $pool.sharedMemory }}}}
{{- end }}

{{- range $model := include "baton.models" . | fromJsonArray }}
{{- range $pool := .pools }}
{{- $this := list $ .component }}
{{- if $model.several }}
{{- /* The PodMonitor makes it the `model` label. A pod's label could not hold a slash. */}}
{{- $_ := set $pool "podAnnotations" (merge (dict "baton/model" $model.name) (.podAnnotations | default dict)) }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- $sizer := dict "baton/sized-by" ($.Values.planner.enabled | ternary "planner" "helm") }}
  {{- include "baton.metadata" (append $this (dict "annotations" $sizer)) | nindent 2 }}
spec:
  {{- $live := lookup "apps/v1" "Deployment" $.Release.Namespace (printf "%s-%s" (include "baton.name" $) .component) }}
  {{- if not $.Values.planner.enabled }}
  replicas: {{ int $pool.replicas }}
  {{- else if eq (dig "metadata" "annotations" "baton/sized-by" "" $live) "helm" }}
  {{- /* Dropping the field before the planner owns it would reset the pool to one worker. */}}
  replicas: {{ $live.spec.replicas }}
  {{- end }}
  # Time for every router to connect to a new worker before the next old one goes.
  minReadySeconds: 5
  progressDeadlineSeconds: {{ add $pool.startupSeconds $.Values.drainSeconds 60 }}
  strategy:
    rollingUpdate:
      maxSurge: {{ $pool.surge | ternary 1 0 }}
      maxUnavailable: {{ $pool.surge | ternary 0 1 }}
  selector:
    matchLabels:
      {{- include "baton.selector" $this | nindent 6 }}
  template:
    {{- include "baton.pod" (dict "root" $ "component" .component "own" $pool "spec" (include "baton.workerPod" (list $ $model $pool)) "spread" true) | nindent 4 }}
---
{{ include "baton.budget" $this }}
{{- end }}
{{- end }}
