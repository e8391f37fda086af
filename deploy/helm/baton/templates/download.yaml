{{- define "baton.downloadPod" -}}
{{- /* One container for each thing on the Hub: its name, and then its arguments. */}}
{{- $downloads := dict }}
{{- range $model := include "baton.models" . | fromJsonArray }}
{{- if not (hasPrefix "/" .model) }}
{{- $_ := set $downloads (print "download" .suffix) (include "baton.modelArgs" .) }}
{{- end }}
{{- range .adapters }}
{{- if not (hasPrefix "/" .) }}
{{- $_ := set $downloads (print "fetch-adapter-" (sha256sum . | trunc 8)) (list . "--adapter" | toYaml) }}
{{- end }}
{{- end }}
{{- end }}
{{ include "baton.identity" . }}
restartPolicy: Never
containers:
  {{- range $name, $args := $downloads }}
  - name: {{ $name }}
    {{- include "baton.image" $ | nindent 4 }}
    {{- include "baton.confined" list | nindent 4 }}
    command: [baton]
    args:
      - download
      {{- $args | nindent 6 }}
      {{- include "baton.logArgs" $ | nindent 6 }}
    env:
      {{- include "baton.hubEnv" $ | nindent 6 }}
    resources: {{ toJson $.Values.router.resources }}
    volumeMounts:
      - {name: tmp, mountPath: /tmp}
      - {name: tmp, mountPath: /cache}
      {{- include "baton.weightsMount" (pick $.Values.weights "subPath") | nindent 6 }}
  {{- end }}
volumes:
  - {name: tmp, emptyDir: {}}
  {{- include "baton.volume" (list "weights" .Values.weights.volume) | nindent 2 }}
{{- end }}

{{- if .Values.weights.download }}
{{- $hook := dict "helm.sh/hook" "pre-install,pre-upgrade" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "baton.metadata" (list . "download" (dict "annotations" $hook)) | nindent 2 }}
spec:
  backoffLimit: 2
  template:
    {{- $own := pick .Values.worker "nodeSelector" "tolerations" "env" "envFrom" "extraVolumes" "extraVolumeMounts" }}
    {{- include "baton.pod" (dict "root" $ "component" "download" "own" $own "spec" (include "baton.downloadPod" .)) | nindent 4 }}
{{- end }}
