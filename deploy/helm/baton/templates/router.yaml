{{- define "baton.routerPod" -}}
{{- $router := .Values.router }}
{{- $weights := ($router.weights).volume | empty | ternary .Values.weights $router.weights }}
{{ include "baton.identity" . }}
terminationGracePeriodSeconds: {{ add $router.lingerSeconds .Values.drainSeconds 10 }}
containers:
  - name: router
    {{- include "baton.image" . | nindent 4 }}
    {{- include "baton.confined" list | nindent 4 }}
    command: [baton]
    args:
      - router
      {{- range include "baton.models" . | fromJsonArray }}
      {{- if .several }}
      - {{ merge (dict "model" .model) .routerFlags .flags | toJson | printf "--models=%s" | quote }}
      {{- else }}
      {{- include "baton.modelArgs" . | nindent 6 }}
      {{- include "baton.flags" .routerFlags | indent 6 }}
      {{- end }}
      {{- end }}
      {{- include "baton.logArgs" . | nindent 6 }}
      - --host=0.0.0.0
      - --port=8000
      - --drain-timeout={{ int64 .Values.drainSeconds }}
      {{- if .Values.secrets.keysFile }}
      - --keys-file=/etc/baton-keys/keys.yaml
      {{- end }}
      {{- with .Values.otlpTracesEndpoint }}
      - {{ printf "--otlp-traces-endpoint=%s" . | quote }}
      {{- end }}
      {{- with .Values.responses }}
      - --{{ if not .store }}no-{{ end }}store-responses
      - --stored-response-ttl={{ int64 .ttlSeconds }}
      - --max-stored-bytes={{ mul .maxMebibytes 1048576 }}
      {{- end }}
      {{- range $router.args }}
      - {{ quote . }}
      {{- end }}
    env:
      {{- include "baton.fleetEnv" . | nindent 6 }}
      {{- include "baton.weightsEnv" (list . $weights) | nindent 6 }}
      {{- include "baton.fromSecret" (list "BATON_ADMIN_KEY" (include "baton.secret" .) "admin-key") | nindent 6 }}
      {{- with .Values.secrets.apiKeys }}
      {{- include "baton.fromSecret" (list "BATON_API_KEY" . "api-keys") | nindent 6 }}
      {{- end }}
    ports:
      - {name: http, containerPort: 8000}
    startupProbe:
      httpGet: {path: /health, port: http}
      periodSeconds: 2
      timeoutSeconds: 2
      failureThreshold: 150
    readinessProbe:
      httpGet: {path: /ready, port: http}
      periodSeconds: 5
      timeoutSeconds: 5
    livenessProbe:
      httpGet: {path: /health, port: http}
      periodSeconds: 10
      timeoutSeconds: 10
      failureThreshold: 6
    {{- with $router.lingerSeconds }}
    lifecycle:
      preStop:
        sleep: {seconds: {{ . }}}
    {{- end }}
    resources: {{ toJson $router.resources }}
    volumeMounts:
      {{- include "baton.fleetMounts" . | nindent 6 }}
      {{- include "baton.weightsMount" $weights | nindent 6 }}
      {{- if .Values.secrets.keysFile }}
      {{- /* No subPath: the kubelet would not bring the Secret's changes. */}}
      - {name: keys-file, mountPath: /etc/baton-keys, readOnly: true}
      {{- end }}
volumes:
  {{- include "baton.fleetVolumes" . | nindent 2 }}
  {{- include "baton.volume" (list "weights" $weights.volume) | nindent 2 }}
  - {name: cache, emptyDir: {}}
  {{- with .Values.secrets.keysFile }}
  - name: keys-file
    secret:
      secretName: {{ quote . }}
      items: [{key: keys.yaml, path: keys.yaml}]
  {{- end }}
{{- end }}

{{- $this := list . "router" }}
{{- $router := .Values.router }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "baton.metadata" $this | nindent 2 }}
spec:
  replicas: {{ $router.replicas }}
  # A router is ready only once a decode worker is.
  progressDeadlineSeconds: {{ add .Values.worker.startupSeconds .Values.drainSeconds 60 }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      {{- include "baton.selector" $this | nindent 6 }}
  template:
    {{- include "baton.pod" (dict "root" $ "component" "router" "own" $router "spec" (include "baton.routerPod" .) "spread" true) | nindent 4 }}
---
{{ include "baton.budget" $this }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "baton.metadata" (append $this (dict "name" (include "baton.name" .) "annotations" .Values.service.annotations)) | nindent 2 }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "baton.selector" $this | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: http}
