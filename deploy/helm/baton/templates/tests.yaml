{{- /* Takes (list $ MODEL) to load that model, or (list $ nil) to try the transfers of all. */}}
{{- define "baton.testPod" -}}
{{- $model := last . }}
{{- $ := first . }}
{{- $test := $.Values.test }}
automountServiceAccountToken: false
restartPolicy: Never
containers:
  - name: test
    {{- include "baton.image" $ | nindent 4 }}
    {{- include "baton.confined" list | nindent 4 }}
    command: [baton]
    {{- if not $model }}
    args:
      - doctor
      - --no-machine
      - --tokens={{ int64 $test.transferTokens }}
      - --min-gb-per-s={{ $test.minGigabytesPerSecond }}
    env:
      {{- include "baton.fleetEnv" $ | nindent 6 }}
    {{- else }}
    args:
      - loadtest
      - http://{{ include "baton.name" $ }}:{{ $.Values.service.port }}
      - --num-prompts={{ int64 $test.requests }}
      - --concurrency={{ int64 $test.concurrency }}
      - --input-tokens={{ int64 $test.promptTokens }}
      - --output-tokens={{ int64 $test.replyTokens }}
      - --vocab=1000
      {{- with $model.slo }}
      - --slo={{ printf "ttft_p%v<%vs,tpot_p%v<%vs" .percentile .ttftSeconds .percentile .tpotSeconds }}
      {{- end }}
      {{- if $model.several }}
      - {{ printf "--model=%s" $model.name | quote }}
      {{- end }}
    {{- with $.Values.secrets }}
    {{- if .apiKeys }}
    env:
      {{- include "baton.fromSecret" (list "BATON_API_KEY" .apiKeys "api-keys") | nindent 6 }}
    {{- else if .keysFile }}
    env:
      {{- include "baton.fromSecret" (list "BATON_API_KEY" .keysFile "test-key") | nindent 6 }}
    {{- end }}
    {{- end }}
    {{- end }}
    resources: {{ toJson $.Values.router.resources }}
    volumeMounts:
      {{- include "baton.fleetMounts" $ | nindent 6 }}
volumes:
  {{- include "baton.fleetVolumes" $ | nindent 2 }}
  - {name: cache, emptyDir: {}}
{{- end }}

{{- $own := include "baton.besideRouters" (list . .Values.test) | fromJson }}
{{- range $weight, $model := prepend (include "baton.models" . | fromJsonArray) nil }}
{{- $component := "test-transfer" }}
{{- with $model }}{{ $component = print "test-slo" .suffix }}{{ end }}
{{- $pod := include "baton.pod" (dict "root" $ "component" $component "own" $own "spec" (include "baton.testPod" (list $ $model))) | fromYaml }}
{{- $hook := dict "helm.sh/hook" "test" "helm.sh/hook-weight" (toString $weight) }}
---
apiVersion: v1
kind: Pod
metadata:
  {{- include "baton.metadata" (list $ $component (merge (dict "annotations" $hook) $pod.metadata)) | nindent 2 }}
spec:
  {{- toYaml $pod.spec | nindent 2 }}
{{- end }}
