{{- $test := .Values.test }}
{{- $slo := .Values.slo }}
{{- $objective := printf "ttft_p%v<%vs,tpot_p%v<%vs" $slo.percentile $slo.ttftSeconds $slo.percentile $slo.tpotSeconds }}
{{- range $weight, $name := list "transfer" "slo" }}
---
apiVersion: v1
kind: Pod
metadata:
  {{- include "baton.metadata" (list $ (printf "test-%s" $name)) | nindent 2 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-weight: {{ quote $weight }}
spec:
  {{- include "baton.pod" $ | nindent 2 }}
  {{- include "baton.placement" (pick $.Values.router "nodeSelector" "tolerations") | trim | nindent 2 }}
  automountServiceAccountToken: false
  restartPolicy: Never
  containers:
    - name: test
      {{- include "baton.image" $ | nindent 6 }}
      {{- include "baton.confined" list | nindent 6 }}
      {{- if eq $name "transfer" }}
      args:
        - doctor
        - --no-machine
        - --tokens={{ int64 $test.transferTokens }}
        - --min-gb-per-s={{ $test.minGigabytesPerSecond }}
      env:
        {{- include "baton.fleetEnv" $ | nindent 8 }}
      {{- else }}
      args:
        - loadtest
        - http://{{ include "baton.name" $ }}:{{ $.Values.service.port }}
        - --num-prompts={{ int64 $test.requests }}
        - --concurrency={{ int64 $test.concurrency }}
        - --input-tokens={{ int64 $test.promptTokens }}
        - --output-tokens={{ int64 $test.replyTokens }}
        - --vocab=1000
        - --slo={{ $objective }}
      {{- with $.Values.secrets.apiKeys }}
      env:
        {{- include "baton.fromSecret" (list "BATON_API_KEY" . "api-keys") | nindent 8 }}
      {{- end }}
      {{- end }}
      resources: {{ toJson $.Values.router.resources }}
      volumeMounts:
        {{- include "baton.fleetMounts" $ | nindent 8 }}
  volumes:
    {{- include "baton.fleetVolumes" $ | nindent 4 }}
    - {name: cache, emptyDir: {}}
{{- end }}
