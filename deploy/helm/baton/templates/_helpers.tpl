{{/*
Names and metadata. In every template, a value that the last release lacked may be missing:
`helm upgrade --reuse-values` keeps the old chart's defaults and ignores the new one's.
*/}}

{{- define "baton.name" -}}
{{- $name := contains "baton" .Release.Name | ternary .Release.Name (printf "%s-baton" .Release.Name) -}}
{{- .Values.fullnameOverride | default $name | trunc 50 | trimSuffix "-" -}}
{{- end -}}

{{/* The `fleet` label of every metric. */}}
{{- define "baton.fleet" -}}
{{ .Release.Namespace }}/{{ .Release.Name }}
{{- end -}}

{{- define "baton.release" -}}
app.kubernetes.io/name: baton
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{/* Takes (list $ COMPONENT). */}}
{{- define "baton.selector" -}}
{{ include "baton.release" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end -}}

{{/* Takes (list $ COMPONENT), and perhaps as a third a dict of its own name, labels or annotations. */}}
{{- define "baton.metadata" -}}
{{- $root := first . }}
{{- $component := index . 1 }}
{{- $own := slice . 2 | first | default dict }}
{{- $labels := include "baton.selector" (list $root $component) | fromYaml }}
{{- $_ := set $labels "app.kubernetes.io/managed-by" $root.Release.Service }}
{{- $_ = set $labels "app.kubernetes.io/version" $root.Chart.AppVersion -}}
name: {{ $own.name | default (printf "%s-%s" (include "baton.name" $root) $component) }}
namespace: {{ $root.Release.Namespace }}
labels:
  {{- merge (dict) ($own.labels | default dict) $labels ($root.Values.commonLabels | default dict) | toYaml | nindent 2 }}
{{- with merge (dict) ($own.annotations | default dict) ($root.Values.commonAnnotations | default dict) }}
annotations:
  {{- toYaml . | nindent 2 }}
{{- end }}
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
