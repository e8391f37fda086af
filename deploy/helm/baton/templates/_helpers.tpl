{{- define "baton.name" -}}
{{- $name := contains "baton" .Release.Name | ternary .Release.Name (printf "%s-baton" .Release.Name) -}}
{{- $name | trunc 50 | trimSuffix "-" -}}
{{- end -}}

{{/* The `fleet` label of every metric. */}}
{{- define "baton.fleet" -}}
{{ .Release.Namespace }}/{{ .Release.Name }}
{{- end -}}

{{- define "baton.release" -}}
app.kubernetes.io/name: baton
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{/* This and the next two take (list $ COMPONENT). */}}
{{- define "baton.selector" -}}
{{ include "baton.release" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end -}}

{{- define "baton.labels" -}}
{{ include "baton.selector" . }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
{{- end -}}

{{- define "baton.metadata" -}}
name: {{ include "baton.name" (first .) }}-{{ last . }}
namespace: {{ (first .).Release.Namespace }}
labels:
  {{- include "baton.labels" . | nindent 2 }}
{{- end -}}

{{- define "baton.secret" -}}
{{ .Values.secrets.fleet | default (printf "%s-fleet" (include "baton.name" .)) }}
{{- end -}}

{{/* Takes (list VARIABLE SECRET KEY). */}}
{{- define "baton.fromSecret" -}}
- name: {{ index . 0 }}
  valueFrom:
    secretKeyRef: {name: {{ index . 1 | quote }}, key: {{ index . 2 }}}
{{- end -}}

{{- define "baton.env" -}}
{{- range $name, $value := . }}
- {name: {{ $name | quote }}, value: {{ $value | toString | quote }}}
{{- end }}
{{- end -}}

{{- define "baton.pod" -}}
enableServiceLinks: false
# The first process of a container ignores SIGTERM until it sets a handler, so a pod that is
# deleted while it loads would go on to join the fleet. This makes the pause process the first.
shareProcessNamespace: true
securityContext:
  {{- toYaml .Values.podSecurityContext | nindent 2 }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ . | quote }}
  {{- end }}
{{- end }}
{{- end -}}

{{/* Takes the capabilities to add. */}}
{{- define "baton.confined" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
    {{- with . }}
    add: {{ toJson . }}
    {{- end }}
{{- end -}}

{{- define "baton.image" -}}
image: {{ printf "%s:%v" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
command: [baton]
terminationMessagePolicy: FallbackToLogsOnError
{{- end -}}

{{/* Takes the settings of the router or of a pool. */}}
{{- define "baton.placement" -}}
{{- range $key, $value := pick . "nodeSelector" "tolerations" "affinity" "runtimeClassName" "priorityClassName" }}
{{- if $value }}
{{ $key }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end -}}

{{/* Takes (list $ COMPONENT). */}}
{{- define "baton.budget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "baton.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "baton.selector" . | nindent 6 }}
{{- end -}}
