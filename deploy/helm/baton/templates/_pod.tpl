{{/* Every pod of the chart is made here, so each hook of values.yaml is written once. */}}

{{/*
A pod's `metadata` and `spec`. It takes a dict:
  root       $
  component  its app.kubernetes.io/component
  own        the component's values, whose hooks join those at the top of values.yaml
  spec       YAML: what is particular to this pod
  spread     true if its replicas spread over nodes where the values say nothing
*/}}
{{- define "baton.pod" -}}
{{- $values := .root.Values }}
{{- $this := list .root .component }}
{{- $hooks := include "baton.hooks" (list $values .own) | fromJson }}
{{- $spec := fromYaml .spec }}
{{- with $spec.Error }}{{ fail . }}{{ end }}
{{- $selector := include "baton.selector" $this | fromYaml }}

{{- $_ := set $spec "enableServiceLinks" false }}
{{- /* The first process of a container ignores SIGTERM until it sets a handler, so a pod that is
deleted while it loads would go on to join the fleet. This makes the pause process the first. */}}
{{- $_ = set $spec "shareProcessNamespace" true }}
{{- $added := pick $hooks "nodeSelector" "tolerations" "affinity" "priorityClassName" "initContainers" }}
{{- $_ = set $added "securityContext" $values.podSecurityContext }}
{{- $_ = set $added "volumes" (concat ($spec.volumes | default list) ($hooks.extraVolumes | default list)) }}
{{- $secrets := list }}
{{- range $values.image.pullSecrets }}{{ $secrets = append $secrets (dict "name" .) }}{{ end }}
{{- $_ = set $added "imagePullSecrets" $secrets }}

{{- $overNodes := dict "topologyKey" "kubernetes.io/hostname" }}
{{- $constraints := list }}
{{- range dig "topologySpreadConstraints" (empty .spread | ternary list (list $overNodes)) $hooks }}
{{- $constraint := merge . (dict "maxSkew" 1 "whenUnsatisfiable" "ScheduleAnyway") }}
{{- if not (hasKey . "labelSelector") }}{{ $_ = set $constraint "labelSelector" (dict "matchLabels" $selector) }}{{ end }}
{{- $constraints = append $constraints $constraint }}
{{- end }}
{{- $_ = set $added "topologySpreadConstraints" $constraints }}
{{- include "baton.setFilled" (list $spec $added) }}

{{- range $spec.containers }}
{{- $env := include "baton.env" (list .env $hooks.env) | fromJsonArray }}
{{- $mounts := concat (.volumeMounts | default list) ($hooks.extraVolumeMounts | default list) }}
{{- include "baton.setFilled" (list . (dict "env" $env "envFrom" $hooks.envFrom "volumeMounts" $mounts)) }}
{{- end }}

{{- $metadata := dict }}
{{- $labels := merge (dict) $selector $hooks.podLabels ($values.commonLabels | default dict) }}
{{- include "baton.setFilled" (list $metadata (dict "labels" $labels "annotations" $hooks.podAnnotations)) }}
{{- toYaml (dict "metadata" $metadata "spec" $spec) }}
{{- end -}}

{{/* Takes (list COMMON OWN), and gives JSON. Maps merge, lists add up, and the rest is replaced. */}}
{{- define "baton.hooks" -}}
{{- $hooks := dict "env" dict }}
{{- range $level := . }}
{{- range list "podLabels" "podAnnotations" "nodeSelector" "affinity" }}
{{- $_ := set $hooks . (mergeOverwrite (get $hooks . | default dict) (get $level . | default dict | deepCopy)) }}
{{- end }}
{{- range list "tolerations" "extraVolumes" "extraVolumeMounts" "initContainers" "envFrom" }}
{{- $_ := set $hooks . (concat (get $hooks . | default list) (get $level . | default list)) }}
{{- end }}
{{- range $name, $value := .env }}{{ $_ := set $hooks.env $name $value }}{{ end }}
{{- with .priorityClassName }}{{ $_ := set $hooks "priorityClassName" . }}{{ end }}
{{- if hasKey . "topologySpreadConstraints" }}{{ $_ := set $hooks "topologySpreadConstraints" .topologySpreadConstraints }}{{ end }}
{{- end }}
{{- toJson $hooks }}
{{- end -}}

{{/*
Takes (list CHARTS_LIST USERS_MAP), and gives JSON. A variable of the user's takes the place of the
chart's, because server-side apply refuses a name twice. Plain values come last, so that they can
say $(NAME) of the others.
*/}}
{{- define "baton.env" -}}
{{- $given := dict }}
{{- $references := list }}
{{- $plain := list }}
{{- range $name, $value := last . }}
{{- if kindIs "map" $value }}
{{- $_ := set $given $name (merge (dict "name" $name) $value) }}
{{- $references = append $references $name }}
{{- else }}
{{- $_ := set $given $name (dict "name" $name "value" (kindIs "string" $value | ternary $value (toJson $value))) }}
{{- $plain = append $plain $name }}
{{- end }}
{{- end }}
{{- $env := list }}
{{- range first . }}
{{- $env = append $env (get $given .name | default .) }}
{{- $_ := unset $given .name }}
{{- end }}
{{- range concat $references $plain }}
{{- with get $given . }}{{ $env = append $env . }}{{ end }}
{{- end }}
{{- toJson $env }}
{{- end -}}

{{/* Takes (list TARGET FIELDS), and sets those that are not empty. */}}
{{- define "baton.setFilled" -}}
{{- range $key, $value := last . }}
{{- if $value }}{{ $_ := set (first $) $key $value }}{{ end }}
{{- end }}
{{- end -}}

{{/* Takes (list $ OWN). The planner and the tests run where the routers do. */}}
{{- define "baton.besideRouters" -}}
{{ include "baton.hooks" (list (pick (first .).Values.router "nodeSelector" "tolerations") (last .)) }}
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
{{- $image := .Values.image }}
{{- $tag := $image.tag | default .Chart.AppVersion }}
{{- if $image.digest -}}
image: {{ printf "%s@%s" $image.repository $image.digest | quote }}
{{- else -}}
image: {{ printf "%s:%s" $image.repository (kindIs "string" $tag | ternary $tag (toJson $tag)) | quote }}
{{- end }}
imagePullPolicy: {{ $image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
{{- end -}}
