{{- define "baton.plannerPod" -}}
{{- $name := include "baton.name" . }}
serviceAccountName: {{ $name }}-planner
containers:
  - name: planner
    {{- include "baton.image" . | nindent 4 }}
    {{- include "baton.confined" list | nindent 4 }}
    command: [baton]
    args:
      - planner
      - --routers={{ $name }}-routers:8000
      - --namespace={{ .Release.Namespace }}
      {{- range include "baton.models" . | fromJsonArray }}
      {{- $flags := dict "ttft" (float64 .slo.ttftSeconds) "tpot" (float64 .slo.tpotSeconds) }}
      {{- range .pools }}
      {{- $_ := set $flags (print .role "-deployment") (print $name "-" .component) }}
      {{- $_ = set $flags (print "min-" .role) .replicas }}
      {{- $_ = set $flags (print "max-" .role) .maxReplicas }}
      {{- end }}
      {{- if .several }}
      - {{ set $flags "model" .name | toJson | printf "--models=%s" | quote }}
      {{- else }}
      {{- include "baton.flags" $flags | indent 6 }}
      {{- end }}
      {{- end }}
      - --percentile={{ .Values.slo.percentile }}
      - --interval={{ int64 .Values.planner.intervalSeconds }}
      - --window={{ int64 .Values.planner.windowSeconds }}
      - --scale-down-delay={{ int64 .Values.planner.scaleDownSeconds }}
      {{- include "baton.logArgs" . | nindent 6 }}
    resources: {{ toJson .Values.planner.resources }}
{{- end }}

{{- if .Values.planner.enabled }}
{{- $this := list . "planner" }}
{{- $name := include "baton.name" . }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "baton.metadata" $this | nindent 2 }}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels:
      {{- include "baton.selector" $this | nindent 6 }}
  template:
    {{- $own := include "baton.besideRouters" (list . .Values.planner) | fromJson }}
    {{- include "baton.pod" (dict "root" $ "component" "planner" "own" $own "spec" (include "baton.plannerPod" .)) | nindent 4 }}
---
# One address for each router, ready or not: each has only its own requests' latencies.
apiVersion: v1
kind: Service
metadata:
  {{- include "baton.metadata" (list . "routers") | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "baton.selector" (list . "router") | nindent 4 }}
  ports:
    - {name: http, port: 8000}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "baton.metadata" $this | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "baton.metadata" $this | nindent 2 }}
rules:
  - apiGroups: [apps]
    resources: [deployments/scale]
    resourceNames:
      {{- range include "baton.workerComponents" . | fromJsonArray }}
      - {{ $name }}-{{ . }}
      {{- end }}
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "baton.metadata" $this | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-planner}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}-planner, namespace: {{ .Release.Namespace }}}
{{- end }}
