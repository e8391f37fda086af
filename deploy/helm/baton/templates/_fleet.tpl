{{/* What routers and workers have in common: the weights, and the way to find each other. */}}

{{- define "baton.logArgs" -}}
- --log-level={{ .Values.logs.level }}
- --log-format={{ .Values.logs.format }}
{{- end -}}

{{/* WEIGHTS, here and below, is the value `weights` or `router.weights`. Takes WEIGHTS. */}}
{{- define "baton.offline" -}}
{{ if or .offline .download }}true{{ end }}
{{- end -}}

{{- define "baton.hubEnv" -}}
- {name: HF_HOME, value: /weights}
{{- with .Values.secrets.hubToken }}
{{ include "baton.fromSecret" (list "HF_TOKEN" . "token") }}
{{- end }}
{{- end -}}

{{/* Takes (list $ WEIGHTS). */}}
{{- define "baton.weightsEnv" -}}
{{- if include "baton.offline" (last .) -}}
- {name: HF_HOME, value: /weights}
- {name: HF_HUB_OFFLINE, value: "1"}
{{- else -}}
{{ include "baton.hubEnv" (first .) }}
{{- end }}
{{- end -}}

{{- define "baton.fleetEnv" -}}
{{ include "baton.fromSecret" (list "BATON_FLEET_TOKEN" (include "baton.secret" .) "fleet-token") }}
{{- $external := .Values.redis.external }}
{{- if $external.urlSecret }}
{{ include "baton.fromSecret" (list "REDIS_URL" $external.urlSecret "url") }}
- name: BATON_REDIS
  value: $(REDIS_URL){{ if $external.caSecret }}?ssl_ca_certs=/etc/redis/ca.crt{{ end }}
{{- else }}
{{ include "baton.fromSecret" (list "REDIS_PASSWORD" (include "baton.secret" .) "redis-password") }}
- name: BATON_REDIS
  value: redis://:$(REDIS_PASSWORD)@{{ include "baton.name" . }}-redis:6379
{{- end }}
{{- end -}}

{{- define "baton.fleetMounts" -}}
- {name: tmp, mountPath: /tmp}
- {name: cache, mountPath: /cache}
{{- if .Values.redis.external.caSecret }}
- {name: redis-ca, mountPath: /etc/redis, readOnly: true}
{{- end }}
{{- end -}}

{{- define "baton.fleetVolumes" -}}
- {name: tmp, emptyDir: {}}
{{- with .Values.redis.external.caSecret }}
- {name: redis-ca, secret: {secretName: {{ quote . }}}}
{{- end }}
{{- end -}}

{{/* Takes WEIGHTS. */}}
{{- define "baton.weightsMount" -}}
- name: weights
  mountPath: /weights
  readOnly: {{ include "baton.offline" . | default "false" }}
  {{- with .subPath }}
  subPath: {{ quote . }}
  {{- end }}
{{- end -}}

{{/* Takes (list NAME SOURCE). */}}
{{- define "baton.volume" -}}
- {{ merge (dict "name" (first .)) (last . | default (dict "emptyDir" dict)) | toJson }}
{{- end -}}

{{- define "baton.identity" -}}
automountServiceAccountToken: false
{{- with .Values.serviceAccountName }}
serviceAccountName: {{ quote . }}
{{- end }}
{{- end -}}
